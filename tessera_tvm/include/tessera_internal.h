// What the library's sources share. They throw TesseraException, which Model turns into a Status.
#ifndef TESSERA_INTERNAL_H
#define TESSERA_INTERNAL_H

#include <sched.h>
#include <unistd.h>

#include <mutex>
#include <map>
#include <optional>
#include <string_view>

#include "tessera.h"

namespace tessera::detail {

[[noreturn]] inline void fail(const std::string& code, const std::string& message,
                              const std::string& where, const std::string& hint) {
  throw TesseraException(Status(code, message, where, hint));
}

[[noreturn]] inline void out_of_memory(const std::string& what, const std::string& where) {
  fail("E_OOM", "cannot allocate " + what, where,
       "use smaller inputs, and check any input whose values decide a size");
}

// "a, b, c", of the text of each item.
template <class Items, class Text>
std::string joined(const Items& items, Text text) {
  std::string all, separator;
  for (const auto& item : items) all += std::exchange(separator, ", ") + text(item);
  return all;
}

struct Descriptor {
  explicit Descriptor(int number) : number(number) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
  const int number;
};

// tessera_file.cpp: the artifact. The records follow those of runtime/signature.py and artifact.py.

struct Symbol {
  std::string name;
  int64_t low, high;
};

struct Dim {  // scale * symbol + offset. With no symbol it is the offset, which is -1 if unknown.
  std::optional<size_t> symbol;
  int64_t scale, offset;
};

struct Spec {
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

struct FirstState {
  size_t input;
  Shape shape;
  std::string_view bytes;
};

struct Artifact {
  std::shared_ptr<void> mapping;  // of the file or its copy, which the views below point into
  std::string name, path, target;
  std::vector<Spec> inputs, outputs;
  std::vector<size_t> given, returned;  // the inputs and outputs that the caller sees
  std::vector<Symbol> symbols;
  std::vector<FirstState> state;
  std::vector<std::pair<size_t, size_t>> updates;  // an output, and the input it replaces
  std::vector<Site> sites;
  std::string_view library, weights;
  int64_t arena_bytes;
};

// Checks the whole file, and gives the best variant that this CPU can run.
Artifact read_artifact(const std::string& path, bool shared);

// tessera_cpu.cpp: this machine.

bool is_native(const Machine& machine);
std::string obstacle(const Machine& machine);  // why its code cannot run here; empty if it can
int default_threads();

// tessera_affinity.cpp: the cores that a call may use, when OpenMP has pinned the calling thread.

struct Binding {
  std::vector<cpu_set_t> masks;  // that OpenMP may have given one of the program's own threads
  cpu_set_t every;               // the CPUs of all its places
  int processors;                // how many the process had before
  int (*in_parallel)();
};

std::optional<Binding> openmp_binding();
int allowed_cpus();

// While it lives, a thread that OpenMP has bound may run in every place, as may those it starts.
class Unpinned {
 public:
  explicit Unpinned(const std::optional<Binding>& binding);
  Unpinned(const Unpinned&) = delete;
  ~Unpinned();
  bool was_bound() const { return was_bound_; }

 private:
  cpu_set_t own_;
  bool was_bound_ = false;
};

// tessera_inputs.cpp: the tensors of a call.

std::string format_shape(const Shape& shape);
std::optional<size_t> byte_count(const Spec& spec, const Shape& shape);  // none if impossible
// Gives the symbols' values. `state` is by input.
Shape check_inputs(const Artifact& artifact, const std::vector<View>& inputs,
                   const std::map<size_t, Tensor>& state);

// tessera_library.cpp: the model's code.

struct Arguments {  // as in runtime/native/call.c, where it is the start of a frame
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

// A private copy of the artifact's library, with its own thread pool.
class Library {
 public:
  struct GiveBack {
    void operator()(Arguments* frame) const;
    Library* library;
  };
  using Frame = std::unique_ptr<Arguments, GiveBack>;  // the memory of one call

  Library(const Artifact& artifact, const Options& options);
  ~Library();
  Frame borrow_frame();
  void measure(Arguments& frame) const { check(measure_(&frame), frame); }
  void run(Arguments& frame) const {
    Unpinned unpinned(binding_);  // a call may start the workers, which inherit its affinity
    check(run_(&frame), frame);
  }

 private:
  template <class Function>
  void find(Function& function, const char* name) const;
  [[noreturn]] void unloadable(const std::string& why) const;
  void check(int32_t status, const Arguments& frame) const;

  const Artifact& artifact_;
  const double timeout_;
  const std::optional<Binding> binding_ = openmp_binding();
  Descriptor image_;
  std::shared_ptr<void> handle_;
  Arguments* (*open_frame_)(int64_t);
  void (*close_frame_)(Arguments*);
  int32_t (*measure_)(Arguments*);
  int32_t (*run_)(Arguments*);
  void (*close_pool_)();
  std::mutex mutex_;
  std::vector<Arguments*> idle_;
  size_t frames_ = 0;
};

}  // namespace tessera::detail

#endif
