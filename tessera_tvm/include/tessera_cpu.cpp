// Finds the instruction sets and the cores that this machine offers.
#include <sys/auxv.h>

#include <cmath>
#include <fstream>
#include <set>
#include <sstream>

#include "tessera_internal.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace tessera::detail {
namespace {

using Names = std::set<std::string>;

// Adds the instruction sets whose bits are set in `word`. `sets` reads "name:bit name:bit".
void add_sets(uint64_t word, const char* sets, Names& names) {
  std::istringstream entries(sets);
  std::string name;
  for (int bit; std::getline(entries >> std::ws, name, ':') >> bit;) {
    if (word >> bit & 1) names.insert(name);
  }
}

#if defined(__x86_64__)

constexpr char kArchitecture[] = "x86_64", kAlias[] = "amd64";

unsigned cpuid(unsigned leaf, unsigned subleaf, unsigned index) {
  unsigned words[4] = {};
  __get_cpuid_count(leaf, subleaf, &words[0], &words[1], &words[2], &words[3]);
  return words[index];
}

Names supported_sets() {
  unsigned xcr0 = 0;
  if (cpuid(1, 0, 2) & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(xcr0) : "c"(0) : "edx");
  Names names;
  for (const auto& row : shared::x86_features) {
    if (row.xcr0_bits & ~xcr0) continue;
    add_sets(cpuid(row.leaf, row.subleaf, row.register_index), row.sets, names);
  }
  return names;
}

#elif defined(__aarch64__)

constexpr char kArchitecture[] = "aarch64", kAlias[] = "arm64";

Names supported_sets() {
  Names names;
  for (const auto& row : shared::arm_features) add_sets(getauxval(row.auxv_entry), row.sets, names);
  return names;
}

#else
#error "Tessera's models run on x86-64 and AArch64"
#endif

std::string architecture(const Machine& machine) {
  return machine.triple.substr(0, machine.triple.find('-'));
}

// Returns the CPU quota of a cgroup in cores, or 0 if it has none.
int quota_of(const std::string& folder) {
  double quota = 0, period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? static_cast<int>(std::min(std::ceil(quota / period), 1e6)) : 0;
}

}  // namespace

bool is_native(const Machine& machine) {
  return architecture(machine) == kArchitecture || architecture(machine) == kAlias;
}

std::string incompatibility(const Machine& machine) {
  if (!is_native(machine)) {
    return std::string("this machine is ") + kArchitecture + ", not " + architecture(machine);
  }
  Names here = supported_sets();
  std::vector<std::string> missing;
  for (const std::string& name : machine.features) {
    if (!here.count(name)) missing.push_back(name);
  }
  if (!missing.empty()) return "this CPU lacks " + join(missing, [](auto name) { return name; });
  if (std::count(machine.features.begin(), machine.features.end(), "amx-tile") &&
      syscall(shared::arch_prctl, shared::request_permission, shared::tile_data)) {
    return "the operating system does not let this process use AMX";
  }
  return "";
}

// Like base/config.py, this limits the affinity by OMP_NUM_THREADS and by each cgroup's quota.
int default_threads() {
  int cores = allowed_cpus(), asked = 0;
  if (const char* text = std::getenv("OMP_NUM_THREADS")) {
    char next = ',';  // in a list, only the first number counts
    std::istringstream(text) >> asked >> next;
    if (asked > 0 && next == ',') cores = std::min(cores, asked);
  }
  std::ifstream membership("/proc/self/cgroup");
  for (std::string number, controllers, group; std::getline(membership, number, ':') &&
                                               std::getline(membership, controllers, ':') &&
                                               std::getline(membership, group);) {
    bool is_v1 = ("," + controllers + ",").find(",cpu,") != std::string::npos;
    if (!controllers.empty() && !is_v1) continue;
    std::string mount = is_v1 ? "/sys/fs/cgroup/cpu" : "/sys/fs/cgroup";
    for (group += '/'; group.find('/') != std::string::npos;) {
      group.erase(group.rfind('/'));
      if (int quota = quota_of(mount + group)) cores = std::min(cores, quota);
    }
  }
  return cores;
}

}  // namespace tessera::detail
