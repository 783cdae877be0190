// Lifts OpenMP's binding of the calling thread, as affinity.py does.
#include <dlfcn.h>

#include <algorithm>
#include <fstream>
#include <set>

#include "tessera_internal.h"

namespace tessera::detail {
namespace {

// The paths of the OpenMP runtimes that the process has loaded.
std::set<std::string> runtimes() {
  std::set<std::string> paths;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    for (const char* name : {"/libgomp", "/libiomp", "/libomp"}) {
      size_t at = line.rfind(name);
      if (at != line.npos && at == line.rfind('/')) paths.insert(line.substr(line.find('/')));
    }
  }
  return paths;
}

template <class Function>
Function* find(void* runtime, const char* name) {
  return reinterpret_cast<Function*>(dlsym(runtime, name));
}

std::optional<Binding> binding_of(void* runtime) {
  auto places = find<int()>(runtime, "omp_get_num_places");
  auto size_of = find<int(int)>(runtime, "omp_get_place_num_procs");
  auto cpus_of = find<void(int, int*)>(runtime, "omp_get_place_proc_ids");
  auto processors = find<int()>(runtime, "omp_get_num_procs");
  auto in_parallel = find<int()>(runtime, "omp_in_parallel");
  if (!places || !size_of || !cpus_of || !processors || !in_parallel || !places()) return {};
  Binding binding{{}, {}, processors(), in_parallel};
  for (int place = 0; place < places(); place++) {
    std::vector<int> cpus(static_cast<size_t>(size_of(place)));
    cpus_of(place, cpus.data());
    cpu_set_t mask = {};
    for (int cpu : cpus) CPU_SET(cpu, &mask);
    CPU_OR(&binding.every, &binding.every, &mask);
    // GCC's runtime always takes the first place. LLVM's and Intel's may take any.
    if (!place || dlsym(runtime, "kmp_get_affinity")) binding.masks.push_back(mask);
  }
  return binding;
}

}  // namespace

// Libraries bring runtimes of their own. Only the first to load saw all of the cores.
std::optional<Binding> openmp_binding() {
  auto variables = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"};
  cpu_set_t before;
  if (std::none_of(variables.begin(), variables.end(), std::getenv) ||
      sched_getaffinity(0, sizeof before, &before)) {
    return {};
  }
  std::optional<Binding> widest;
  for (const std::string& path : runtimes()) {
    void* runtime = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);  // kept, for `in_parallel`
    auto binding = runtime ? binding_of(runtime) : std::nullopt;
    if (binding && (!widest || binding->processors > widest->processors)) widest = binding;
  }
  sched_setaffinity(0, sizeof before, &before);  // LLVM's runtime binds a thread that asks
  return widest;
}

Unpinned::Unpinned(const std::optional<Binding>& binding) {
  auto is_own = [&](const cpu_set_t& mask) { return CPU_EQUAL(&own_, &mask); };
  was_bound_ = binding && !sched_getaffinity(0, sizeof own_, &own_) &&
               (std::any_of(binding->masks.begin(), binding->masks.end(), is_own) ||
                binding->in_parallel()) &&
               !sched_setaffinity(0, sizeof binding->every, &binding->every);
}

Unpinned::~Unpinned() {
  if (was_bound_) sched_setaffinity(0, sizeof own_, &own_);
}

int allowed_cpus() {
  std::optional<Binding> binding = openmp_binding();
  Unpinned unpinned(binding);  // the kernel leaves out the CPUs that the cpuset lacks
  cpu_set_t allowed;
  int count = sched_getaffinity(0, sizeof allowed, &allowed) ? CPU_SETSIZE : CPU_COUNT(&allowed);
  return unpinned.was_bound() ? std::min(count, binding->processors) : count;
}

}  // namespace tessera::detail
