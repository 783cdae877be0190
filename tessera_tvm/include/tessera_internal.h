// Declares what the library's sources share. Internal functions report a failure by throwing
// TesseraException, which Model turns into a Status.
#ifndef TESSERA_INTERNAL_H
#define TESSERA_INTERNAL_H

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <string_view>
#include <tuple>

#include "tessera.h"

// The tables, errors and checks that the Python runtime reads too.
namespace tessera::shared {

using Text = const char*;

struct X86Features {
  unsigned leaf, subleaf, register_index, xcr0_bits;
  Text sets;
};

struct ArmFeatures {
  unsigned long auxv_entry;
  Text sets;
};

struct Error {
  Text code, message, hint;
};

#define CONSTANT(name, value) inline constexpr int64_t name = value;
#define TABLE(Item, name, ...) inline constexpr Item name[] = {__VA_ARGS__};
#define ROW(...) {__VA_ARGS__}
#define ERROR(name, python_class, ...) inline constexpr Error name = {__VA_ARGS__};
#define FACTS(...) [__VA_ARGS__]
#define RULE(condition, error) (condition) ? &error : nullptr
#define CHECK(name, facts, ...)                \
  template <class... Facts>                    \
  const Error* name(const Facts&... given) {   \
    const auto facts = std::tie(given...);     \
    for (const Error* error : {__VA_ARGS__}) { \
      if (error) return error;                 \
    }                                          \
    return nullptr;                            \
  }
#include "tessera_checks.def"
#include "tessera_tables.def"

}  // namespace tessera::shared

namespace tessera::detail {

using std::to_string;
using Placeholders = std::initializer_list<std::pair<std::string_view, std::string_view>>;

// Replaces each {name} in `text` with its value. The values themselves are not searched.
inline std::string fill(std::string_view text, Placeholders values) {
  std::string result;
  while (!text.empty()) {
    std::string_view name = text[0] == '{' ? text.substr(1, text.find('}') - 1) : "";
    auto has_name = [&](const auto& pair) { return pair.first == name; };
    auto found = std::find_if(values.begin(), values.end(), has_name);
    result += found == values.end() ? text.substr(0, 1) : found->second;
    text.remove_prefix(found == values.end() ? 1 : std::min(name.size() + 2, text.size()));
  }
  return result;
}

[[noreturn]] inline void fail(const std::string& code, const std::string& message,
                              const std::string& where, const std::string& hint) {
  throw TesseraException(Status(code, message, where, hint));
}

[[noreturn]] inline void fail(const shared::Error& error, const std::string& where,
                              Placeholders values) {
  fail(error.code, fill(error.message, values), where, fill(error.hint, values));
}

// Formats each item, and joins the results with commas.
template <class Items, class Format>
std::string join(const Items& items, Format format) {
  std::string all, separator;
  for (const auto& item : items) all += std::exchange(separator, ", ") + format(item);
  return all;
}

template <class Items, class Item>
bool contains(const Items& items, const Item& item) {
  return std::find(std::begin(items), std::end(items), item) != std::end(items);
}

struct FileDescriptor {
  explicit FileDescriptor(int number) : number(number) {}
  FileDescriptor(const FileDescriptor&) = delete;
  ~FileDescriptor() {
    if (number >= 0) close(number);
  }
  const int number;
};

// tessera_file.cpp and tessera_header.cpp: the artifact. These structs follow the dataclasses of
// runtime/signature.py and runtime/artifact.py.

struct Symbol {
  std::string name;
  int64_t low;
  std::optional<int64_t> high;
};

// A dimension is `scale * symbol + offset`. With no symbol it is the offset, or -1 if unknown.
struct Dim {
  std::optional<size_t> symbol;
  int64_t scale, offset;
  bool is_static() const { return !symbol && offset >= 0; }
};

struct TensorSpec {
  std::string name, dtype;
  size_t itemsize;
  std::vector<Dim> shape;
};

struct Site {
  std::string kernel, where, code, message, hint;
};

struct Machine {
  std::string name, triple;
  std::vector<std::string> features;
};

struct InitialState {
  size_t input;
  Shape shape;
  std::string_view bytes;
};

struct Artifact {
  std::shared_ptr<void> mapping;  // the file or its copy, which the views below point into
  std::string name, path, target;
  std::vector<TensorSpec> inputs, outputs;
  std::vector<size_t> given, returned;  // indices of the inputs and outputs that the caller sees
  std::vector<Symbol> symbols;
  std::vector<InitialState> state;
  std::vector<std::pair<size_t, size_t>> updates;  // an output, and the input that it overwrites
  std::vector<Site> sites;
  std::string_view library, weights;
  int64_t arena_bytes = 0;
};

[[noreturn]] inline void damaged(const std::string& path, const std::string& reason) {
  fail(shared::damaged, path, {{"path", path}, {"reason", reason}});
}

// Checks the whole file, and returns the best variant that this CPU can run.
Artifact read_artifact(const std::string& path, bool map_file);
// Fills `artifact` from the header at `offset`. The checksum has not been compared yet.
void read_header(std::string_view file, size_t offset, uint32_t version, Artifact& artifact);

// tessera_cpu.cpp: this machine.

bool is_native(const Machine& machine);
// Says why this CPU cannot run code for `machine`, or returns "" if it can.
std::string incompatibility(const Machine& machine);
int default_threads();

// tessera_affinity.cpp: the cores that a call may use, when OpenMP has pinned the calling thread.

struct OpenMpBinding {
  std::vector<cpu_set_t> masks;  // the masks that OpenMP may give one of the program's own threads
  cpu_set_t all_cpus;            // the union of its places
  int cpu_count;                 // how many CPUs the process had before it was pinned
  int (*in_parallel)();
};

std::optional<OpenMpBinding> openmp_binding();
int allowed_cpus();

// In its scope, a thread that OpenMP has pinned may run in every place, as may threads it starts.
class ScopedUnpin {
 public:
  explicit ScopedUnpin(const std::optional<OpenMpBinding>& binding);
  ScopedUnpin(const ScopedUnpin&) = delete;
  ~ScopedUnpin();
  bool was_pinned() const { return was_pinned_; }

 private:
  cpu_set_t own_;
  bool was_pinned_ = false;
};

// tessera_inputs.cpp: the tensors of a call.

std::string format_shape(const Shape& shape);
// Returns nothing if a size is negative or the count overflows.
std::optional<size_t> byte_count(const TensorSpec& spec, const Shape& shape);
// Returns the values of the symbols. `state` is keyed by the index of an input.
Shape check_inputs(const Artifact& artifact, const std::vector<View>& inputs,
                   const std::map<size_t, Tensor>& state);

// tessera_library.cpp: the model's code.

// A mutex that fork() waits for, so that a child finds it unlocked and its data consistent. A
// thread that holds several must lock them in the order of their construction.
struct ForkSafeMutex : std::mutex {
  ForkSafeMutex();
  ~ForkSafeMutex();
};

// This mirrors `Arguments` in runtime/native/call.c, which is the start of a frame.
struct Arguments {
  void **inputs, **outputs;
  int64_t *sizes, *dims;
  const void* weights;
  void *site_ns, *site_copy;
  int64_t timeout_ns;
  void *lock, *interrupted, *unlock, *device;
  struct {
    int32_t site, cause;
    int64_t value, bytes;
    char message[512];
  } failure;
};

// A private copy of the artifact's shared library, with its own thread pool.
class Library {
 public:
  struct ReturnFrame {
    void operator()(Arguments* frame) const;
    Library* library;
  };
  using Frame = std::unique_ptr<Arguments, ReturnFrame>;  // the memory of one running call

  Library(const Artifact& artifact, const Options& options);
  ~Library();
  Frame borrow_frame();
  void measure(Arguments& frame) const { check(measure_(&frame), frame); }
  void run(Arguments& frame) const {
    ScopedUnpin unpin(binding_);  // a call may start the workers, which inherit its affinity
    check(run_(&frame), frame);
  }

 private:
  template <class Function>
  void find(Function& function, const char* name) const;
  [[noreturn]] void unloadable(const std::string& reason) const;
  void check(int32_t status, const Arguments& frame) const;

  const Artifact& artifact_;
  const double timeout_;
  const std::optional<OpenMpBinding> binding_ = openmp_binding();
  FileDescriptor image_;
  std::shared_ptr<void> handle_;
  Arguments* (*open_frame_)(int64_t);
  void (*close_frame_)(Arguments*);
  int32_t (*measure_)(Arguments*);
  int32_t (*run_)(Arguments*);
  void (*close_pool_)();
  ForkSafeMutex mutex_;
  std::vector<Arguments*> idle_frames_;
  size_t frame_count_ = 0;
};

}  // namespace tessera::detail

#endif
