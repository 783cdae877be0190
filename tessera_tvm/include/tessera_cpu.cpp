// What this machine can run. runtime/cpu_features.py has the same tables.
#include <sys/auxv.h>

#include <algorithm>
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

Names set_in(uint64_t word, const char* row) {
  Names names;
  std::istringstream entries(row);
  std::string name;
  for (int bit; std::getline(entries >> std::ws, name, ':') >> bit;) {
    if (word >> bit & 1) names.insert(name);
  }
  return names;
}

#if defined(__x86_64__)

constexpr char kArchitecture[] = "x86_64", kAlias[] = "amd64";

constexpr struct {
  unsigned leaf, subleaf, index;  // of the register; 0 is EAX
  const char* sets;
} kRows[] = {
    {1, 0, 2, "sse3:0 ssse3:9 fma:12 sse4.1:19 sse4.2:20 movbe:22 popcnt:23 avx:28 f16c:29"},
    {7, 0, 1,
     "bmi:3 avx2:5 bmi2:8 avx512f:16 avx512dq:17 adx:19 avx512ifma:21 avx512cd:28"
     " avx512bw:30 avx512vl:31"},
    {7, 0, 2, "avx512vbmi:1 avx512vbmi2:6 gfni:8 avx512vnni:11 avx512bitalg:12 avx512vpopcntdq:14"},
    {7, 0, 3, "avx512fp16:23"},
    {7, 1, 0, "avxvnni:4 avx512bf16:5 avxifma:23"},
    {7, 1, 3, "avxvnniint8:4 avxneconvert:5 avxvnniint16:10 egpr:21"},
    {0x24, 0, 1, "avx10.2:1"},
    {0x80000001, 0, 2, "lzcnt:5 sse4a:6 xop:11 fma4:16 tbm:21"},
};

unsigned cpuid(unsigned leaf, unsigned subleaf, unsigned index) {
  unsigned words[4] = {};
  __get_cpuid_count(leaf, subleaf, &words[0], &words[1], &words[2], &words[3]);
  return words[index];
}

// The bits of XCR0 by which the system says that it saves the registers that a set uses.
unsigned registers_of(const std::string& name) {
  auto starts = [&](const char* prefix) { return name.rfind(prefix, 0) == 0; };
  if (starts("avx512") || starts("avx10")) return 0xE6;
  if (starts("avx") || starts("fma") || starts("f16c") || starts("xop")) return 0x6;
  return name == "egpr" ? 1 << 19 : 0;
}

Names present() {
  unsigned saved = 0;
  if (cpuid(1, 0, 2) & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  Names names;
  for (const auto& row : kRows) {
    for (const std::string& name : set_in(cpuid(row.leaf, row.subleaf, row.index), row.sets)) {
      if (!(registers_of(name) & ~saved)) names.insert(name);
    }
  }
  return names;
}

#elif defined(__aarch64__)

constexpr char kArchitecture[] = "aarch64", kAlias[] = "arm64";

Names present() {
  Names names =
      set_in(getauxval(AT_HWCAP),
             "neon:1 fullfp16:10 rdm:12 complxnum:14 sha3:17 dotprod:20 sve:22 fp16fml:23");
  names.merge(set_in(getauxval(AT_HWCAP2), "sve2:1 i8mm:13 bf16:14 cssc:34 sve2p1:36 mops:43"));
  return names;
}

#else
#error "Tessera's models run on x86-64 and AArch64"
#endif

std::string architecture(const Machine& machine) {
  return machine.triple.substr(0, machine.triple.find('-'));
}

// The CPU quota of one cgroup, in cores; 0 if it has none.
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

std::string obstacle(const Machine& machine) {
  if (!is_native(machine)) {
    return std::string("this machine is ") + kArchitecture + ", not " + architecture(machine);
  }
  Names here = present();
  std::vector<std::string> missing;
  for (const std::string& name : machine.features) {
    if (!here.count(name)) missing.push_back(name);
  }
  return missing.empty() ? "" : "this CPU lacks " + joined(missing, [](auto name) { return name; });
}

// As in config.py: the affinity, within OMP_NUM_THREADS and the quota of each cgroup.
int default_threads() {
  int cores = allowed_cpus(), asked = 0;
  if (const char* text = std::getenv("OMP_NUM_THREADS")) {
    char next = ',';  // a list's first number counts
    std::istringstream(text) >> asked >> next;
    if (asked > 0 && next == ',') cores = std::min(cores, asked);
  }
  std::ifstream membership("/proc/self/cgroup");
  for (std::string number, controllers, group; std::getline(membership, number, ':') &&
                                               std::getline(membership, controllers, ':') &&
                                               std::getline(membership, group);) {
    bool is_first_version = ("," + controllers + ",").find(",cpu,") != std::string::npos;
    if (!controllers.empty() && !is_first_version) continue;
    std::string mount = is_first_version ? "/sys/fs/cgroup/cpu" : "/sys/fs/cgroup";
    for (group += '/'; group.find('/') != std::string::npos;) {
      group.erase(group.rfind('/'));
      if (int quota = quota_of(mount + group)) cores = std::min(cores, quota);
    }
  }
  return cores;
}

}  // namespace tessera::detail
