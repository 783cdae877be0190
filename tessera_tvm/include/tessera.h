// Loads a .tessera artifact and runs it, with no Python. It needs C++17.
//
// A call that can fail returns a Status. With TESSERA_EXCEPTIONS defined, it returns nothing and
// throws TesseraException.
#ifndef TESSERA_H
#define TESSERA_H

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace tessera {

// The outcome of a call. Its codes are those of the Python errors.
class Status {
 public:
  Status() = default;
  Status(std::string code, std::string message, std::string where, std::string hint)
      : code_(std::move(code)),
        message_(std::move(message)),
        where_(std::move(where)),
        hint_(std::move(hint)) {}

  bool ok() const { return code_ == "TESSERA_OK"; }
  const std::string& code() const { return code_; }
  const std::string& message() const { return message_; }
  const std::string& where() const { return where_; }  // a line of the model, an input or a file
  const std::string& hint() const { return hint_; }

 private:
  std::string code_ = "TESSERA_OK", message_, where_, hint_;
};

class TesseraException : public std::runtime_error, public Status {
 public:
  explicit TesseraException(const Status& status)
      : std::runtime_error(status.code() + ": " + status.message() + " @ " + status.where()),
        Status(status) {}
};

using Shape = std::vector<int64_t>;

// Returns NumPy's name for an element type.
template <class T>
std::string dtype_of() {
  static_assert(std::is_arithmetic_v<T>, "for other types, give the dtype by name");
  if (std::is_same_v<std::remove_cv_t<T>, bool>) return "bool";
  const char* kind = std::is_floating_point_v<T> ? "float" : std::is_signed_v<T> ? "int" : "uint";
  return kind + std::to_string(8 * sizeof(T));
}

// An input: the caller's dense, row-major memory. If the model modifies it, it must not be const.
struct View {
  template <class T>
  View(std::string dtype, Shape shape, T* data, size_t bytes)
      : dtype(std::move(dtype)),
        shape(std::move(shape)),
        data(data),
        bytes(bytes),
        writable(!std::is_const_v<T>) {}

  // Views a std::vector, a std::array or anything else that has data() and size().
  template <class Values, class T = std::remove_pointer_t<decltype(std::declval<Values&>().data())>>
  View(Values&& values, Shape shape)
      : View(dtype_of<T>(), std::move(shape), values.data(), values.size() * sizeof(T)) {}

  std::string dtype;
  Shape shape;
  const void* data;
  size_t bytes;
  bool writable;
};

// An output, which owns its memory.
struct Tensor {
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  // Returns the elements, or null if they are not of type T.
  template <class T>
  T* data() const {
    return dtype == dtype_of<T>() ? static_cast<T*>(memory.get()) : nullptr;
  }
  size_t size() const {
    size_t count = 1;
    for (int64_t dim : shape) count *= static_cast<size_t>(dim);
    return count;
  }
  View view() const { return {dtype, shape, memory.get(), bytes}; }

  std::string name, dtype;
  Shape shape;
  size_t bytes = 0;
  std::unique_ptr<void, Free> memory;  // aligned to 64 bytes
};

// Describes an input or an output. A dimension that can vary is -1.
struct TensorInfo {
  std::string name, dtype;
  Shape shape;
};

struct Options {
  int threads = 0;     // how many work on a call, the caller included; 0 for the default
  double timeout = 0;  // the seconds after which a call is stopped; 0 for no limit
  // Maps the weights from the file instead of copying them, so that processes share them. Nothing
  // may then write into the file while the model is loaded.
  bool mmap = false;
};

// The ABI tag lets one program link files that are built with and without TESSERA_EXCEPTIONS.
#ifdef TESSERA_EXCEPTIONS
#define TESSERA_RESULT [[gnu::abi_tag("throwing")]] void
#else
#define TESSERA_RESULT [[nodiscard]] Status
#endif

// A loaded model. Any number of threads may use the const members at once.
class Model {
 public:
  Model() noexcept;
  Model(Model&&) noexcept;
  Model& operator=(Model&&) noexcept;
  ~Model();

  // The file holds native code, so it must be one that you trust. A failure changes nothing.
  TESSERA_RESULT load(const std::string& path, const Options& options = {}) {
    return report(try_load(path, options));
  }

  // The tensors are in the order of inputs() and outputs(). A failure changes nothing.
  TESSERA_RESULT run(const std::vector<View>& inputs, std::vector<Tensor>& outputs) const {
    return report(try_run(inputs, outputs));
  }

  // These are empty until a model is loaded.
  std::vector<TensorInfo> inputs() const;
  std::vector<TensorInfo> outputs() const;
  std::string target() const;  // the variant in use, such as "cpu:x86-64-v4"

 private:
#ifdef TESSERA_EXCEPTIONS
  [[gnu::abi_tag("throwing")]] static void report(const Status& status) {
    if (!status.ok()) throw TesseraException(status);
  }
#else
  static Status report(Status status) { return status; }
#endif
  Status try_load(const std::string& path, const Options& options);
  Status try_run(const std::vector<View>& inputs, std::vector<Tensor>& outputs) const;

  class Loaded;
  std::unique_ptr<Loaded> loaded_;
};

#undef TESSERA_RESULT

}  // namespace tessera

#endif
