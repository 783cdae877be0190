# cmake -S . -B build -DTessera_DIR="$(tessera include)" [-DTESSERA_EXCEPTIONS=ON]
cmake_minimum_required(VERSION 3.18)
project(run_model CXX)

find_package(Tessera CONFIG REQUIRED)
add_executable(run_model main.cpp)
target_link_libraries(run_model PRIVATE Tessera::tessera)
