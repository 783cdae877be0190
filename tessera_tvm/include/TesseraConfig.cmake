# Defines the target Tessera::tessera, a static library that is built with your project.
if(TARGET Tessera::tessera)
  return()
endif()

include(CMakeFindDependencyMacro)
find_dependency(nlohmann_json 3)
find_dependency(Threads)
find_dependency(ZLIB)

option(TESSERA_EXCEPTIONS "Throw TesseraException in place of returning a Status" OFF)

file(GLOB tessera_sources "${CMAKE_CURRENT_LIST_DIR}/tessera_*.cpp")
add_library(tessera STATIC ${tessera_sources})
add_library(Tessera::tessera ALIAS tessera)
set_target_properties(tessera PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(tessera PUBLIC "${CMAKE_CURRENT_LIST_DIR}")
target_compile_features(tessera PUBLIC cxx_std_17)
# The sources use exceptions internally, even in a project that disables them.
target_compile_options(tessera PRIVATE -fexceptions)
target_link_libraries(tessera
  PRIVATE nlohmann_json::nlohmann_json Threads::Threads ZLIB::ZLIB ${CMAKE_DL_LIBS})
if(TESSERA_EXCEPTIONS)
  target_compile_definitions(tessera INTERFACE TESSERA_EXCEPTIONS)
endif()
