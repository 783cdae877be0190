// Undoes OpenMP's pinning of the calling thread during a call. base/affinity.py explains why.
#include <dlfcn.h>

#include <fstream>
#include <set>

#include "tessera_internal.h"

namespace tessera::detail {
namespace {

// Returns the paths of the OpenMP runtimes that the process has loaded.
std::set<std::string> loaded_runtimes() {
  std::set<std::string> paths;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    for (const char* prefix : shared::openmp_library_prefixes) {
      size_t at = line.rfind(std::string("/") + prefix);
      if (at != line.npos && at == line.rfind('/')) paths.insert(line.substr(line.find('/')));
    }
  }
  return paths;
}

template <class Function>
Function* find_symbol(void* runtime, const char* name) {
  return reinterpret_cast<Function*>(dlsym(runtime, name));
}

std::optional<OpenMpBinding> binding_of(void* runtime) {
  auto places = find_symbol<int()>(runtime, "omp_get_num_places");
  auto size_of = find_symbol<int(int)>(runtime, "omp_get_place_num_procs");
  auto cpus_of = find_symbol<void(int, int*)>(runtime, "omp_get_place_proc_ids");
  auto cpu_count = find_symbol<int()>(runtime, "omp_get_num_procs");
  auto in_parallel = find_symbol<int()>(runtime, "omp_in_parallel");
  if (!places || !size_of || !cpus_of || !cpu_count || !in_parallel || !places()) return {};
  OpenMpBinding binding{{}, {}, cpu_count(), in_parallel};
  for (int place = 0; place < places(); place++) {
    std::vector<int> cpus(static_cast<size_t>(size_of(place)));
    cpus_of(place, cpus.data());
    cpu_set_t mask = {};
    for (int cpu : cpus) CPU_SET(cpu, &mask);
    CPU_OR(&binding.all_cpus, &binding.all_cpus, &mask);
    // GCC's runtime always takes the first place. LLVM's and Intel's may take any.
    if (!place || dlsym(runtime, "kmp_get_affinity")) binding.masks.push_back(mask);
  }
  return binding;
}

}  // namespace

// Several libraries may each bring an OpenMP runtime. Only the first to load saw all of the cores,
// so the widest binding is the right one.
std::optional<OpenMpBinding> openmp_binding() {
  auto is_set = [](const char* name) { return std::getenv(name) && *std::getenv(name); };
  const auto& variables = shared::openmp_variables;
  cpu_set_t before;
  if (std::none_of(std::begin(variables), std::end(variables), is_set) ||
      sched_getaffinity(0, sizeof before, &before)) {
    return {};
  }
  std::optional<OpenMpBinding> widest;
  for (const std::string& path : loaded_runtimes()) {
    void* runtime = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);  // kept open for `in_parallel`
    auto binding = runtime ? binding_of(runtime) : std::nullopt;
    if (binding && (!widest || binding->cpu_count > widest->cpu_count)) widest = binding;
  }
  sched_setaffinity(0, sizeof before, &before);  // LLVM's runtime pins a thread that queries it
  return widest;
}

ScopedUnpin::ScopedUnpin(const std::optional<OpenMpBinding>& binding) {
  auto is_own = [&](const cpu_set_t& mask) { return CPU_EQUAL(&own_, &mask); };
  was_pinned_ = binding && !sched_getaffinity(0, sizeof own_, &own_) &&
                (std::any_of(binding->masks.begin(), binding->masks.end(), is_own) ||
                 binding->in_parallel()) &&
                !sched_setaffinity(0, sizeof binding->all_cpus, &binding->all_cpus);
}

ScopedUnpin::~ScopedUnpin() {
  if (was_pinned_) sched_setaffinity(0, sizeof own_, &own_);
}

int allowed_cpus() {
  std::optional<OpenMpBinding> binding = openmp_binding();
  ScopedUnpin unpin(binding);  // the kernel leaves out the CPUs that the cpuset lacks
  cpu_set_t allowed;
  int count = sched_getaffinity(0, sizeof allowed, &allowed) ? CPU_SETSIZE : CPU_COUNT(&allowed);
  return unpin.was_pinned() ? std::min(count, binding->cpu_count) : count;
}

}  // namespace tessera::detail
