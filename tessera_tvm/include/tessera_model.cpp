// The model that users call, as in runtime/model.py.
#include <algorithm>
#include <cstring>
#include <map>

#include "tessera_internal.h"

namespace tessera {
namespace {

using namespace detail;

constexpr int kMostThreads = 1024;
constexpr size_t kAlignment = 64;
constexpr int64_t kDataDependent = -(int64_t{1} << 62);  // in place of a dimension of an output

// It has the contents of `source`, if there is one.
Tensor allocate(const Spec& spec, const Shape& shape, const void* source = nullptr) {
  auto place = [&] { return "tensor '" + spec.name + "'"; };
  if (std::any_of(shape.begin(), shape.end(), [](int64_t size) { return size < 0; })) {
    fail("E_LAUNCH_INVALID_SHAPE",
         "these inputs give output '" + spec.name + "' the impossible shape " + format_shape(shape),
         place(), "an input is probably too small for the model");
  }
  // The kernel may promise more than the machine has, and kill the process when it is used.
  static const size_t most = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  Tensor tensor{spec.name, spec.dtype, shape, byte_count(spec, shape).value_or(SIZE_MAX), nullptr};
  if (tensor.bytes < most) {
    size_t padded = (tensor.bytes / kAlignment + 1) * kAlignment;
    tensor.memory.reset(std::aligned_alloc(kAlignment, padded));
  }
  if (!tensor.memory) out_of_memory(place() + " of shape " + format_shape(shape), place());
  if (source) std::memcpy(tensor.memory.get(), source, tensor.bytes);
  return tensor;
}

TensorInfo describe(const Spec& spec) {
  TensorInfo info{spec.name, spec.dtype, {}};
  for (const Dim& dim : spec.shape) info.shape.push_back(dim.symbol ? -1 : dim.offset);
  return info;
}

std::vector<TensorInfo> describe(const std::vector<Spec>& specs, const std::vector<size_t>& which) {
  std::vector<TensorInfo> infos;
  for (size_t index : which) infos.push_back(describe(specs[index]));
  return infos;
}

template <class Action>
Status status_of(Action action) {
  try {
    action();
    return {};
  } catch (const TesseraException& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {"E_OOM", "out of memory", "the C++ API", "free memory"};  // short, so on the stack
  }
}

}  // namespace

class Model::Loaded {
 public:
  Loaded(const std::string& path, const Options& options)
      : artifact(read_artifact(path, options.mmap)), library_(artifact, options) {
    for (const auto& [index, shape, first] : artifact.state) {
      const Spec& spec = artifact.inputs[index];
      if (byte_count(spec, shape) != first.size()) contradiction(spec);
      state_.emplace(index, allocate(spec, shape, first.data()));
    }
  }

  std::vector<Tensor> run(const std::vector<View>& inputs) {
    std::unique_lock<std::mutex> turn(state_mutex_, std::defer_lock);
    if (!artifact.state.empty()) turn.lock();
    Shape sizes = check_inputs(artifact, inputs, state_);
    std::vector<void*> addresses(artifact.inputs.size());
    std::vector<Tensor> copies;  // of the inputs that are unaligned, or null because they are empty
    for (size_t at = 0; at < inputs.size(); at++) {
      const Spec& spec = artifact.inputs[artifact.given[at]];
      void* data = const_cast<void*>(inputs[at].data);
      if (!data || reinterpret_cast<uintptr_t>(data) % spec.itemsize) {
        data = copies.emplace_back(allocate(spec, inputs[at].shape, data)).memory.get();
      }
      addresses[artifact.given[at]] = data;
    }
    for (const auto& [index, tensor] : state_) addresses[index] = tensor.memory.get();
    std::vector<Tensor> flat = call(addresses, sizes);

    std::vector<Tensor> results(artifact.returned.size());
    for (size_t at = 0; at < results.size(); at++) {  // results never alias each other
      size_t index = artifact.returned[at];
      if (!is_first(at))
        results[at] =
            allocate(artifact.outputs[index], flat[index].shape, flat[index].memory.get());
    }
    for (const auto& [output, input] : artifact.updates) overwrite(inputs, input, flat[output]);
    for (size_t at = 0; at < results.size(); at++) {
      if (!results[at].memory) results[at] = std::move(flat[artifact.returned[at]]);
    }
    return results;
  }

  const Artifact artifact;

 private:
  // Whether no earlier result is the same output.
  bool is_first(size_t at) const {
    auto start = artifact.returned.begin(), here = start + static_cast<ptrdiff_t>(at);
    return std::find(start, here, *here) == here;
  }

  std::vector<Tensor> call(std::vector<void*>& inputs, Shape& sizes) {
    const std::vector<Spec>& specs = artifact.outputs;
    std::vector<size_t> ends = {0};  // of each output's dimensions
    for (const Spec& spec : specs) ends.push_back(ends.back() + spec.shape.size());
    Shape dims(ends.back());
    auto shape_of = [&](size_t n) {
      return Shape(dims.data() + ends[n], dims.data() + ends[n + 1]);
    };

    std::vector<void*> outputs(specs.size());
    Library::Frame frame = library_.borrow_frame();
    frame->inputs = inputs.data();
    frame->outputs = outputs.data();
    frame->sizes = sizes.data();
    frame->dims = dims.data();
    library_.measure(*frame);
    std::vector<Tensor> tensors(specs.size());
    for (size_t n = 0; n < specs.size(); n++) {
      Shape shape = shape_of(n);
      if (std::count(shape.begin(), shape.end(), kDataDependent)) continue;
      tensors[n] = allocate(specs[n], shape);
      outputs[n] = tensors[n].memory.get();
    }
    library_.run(*frame);
    for (size_t n = 0; n < specs.size();
         n++) {  // those that depend on data are in the frame's heap
      if (!tensors[n].memory) tensors[n] = allocate(specs[n], shape_of(n), outputs[n]);
    }
    return tensors;
  }

  void overwrite(const std::vector<View>& inputs, size_t input, Tensor& value) {
    auto store = [&](const View& target) {
      if (target.bytes != value.bytes) contradiction(artifact.inputs[input]);
      if (value.bytes) std::memcpy(const_cast<void*>(target.data), value.memory.get(), value.bytes);
    };
    if (auto kept = state_.find(input); kept != state_.end()) {
      const std::vector<Dim>& dims = artifact.inputs[input].shape;
      if (std::any_of(dims.begin(), dims.end(), [](const Dim& dim) { return dim.symbol; })) {
        kept->second = std::move(value);  // it can change its shape
      } else {
        store(kept->second.view());
      }
    }
    for (size_t at = 0; at < inputs.size(); at++) {
      if (artifact.given[at] == input) store(inputs[at]);
    }
  }

  [[noreturn]] void contradiction(const Spec& spec) const {
    fail("E_ARTIFACT_INVALID", "the model has a value of the wrong size for '" + spec.name + "'",
         artifact.path, "compile it again");
  }

  Library library_;
  std::mutex state_mutex_;
  std::map<size_t, Tensor> state_;  // by input
};

Model::Model() noexcept = default;
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

Status Model::try_load(const std::string& path, const Options& options) {
  return status_of([&] {
    if (options.threads < 0 || options.threads > kMostThreads) {
      fail("E_INVALID_OPTION",
           "threads must be from 0 to " + std::to_string(kMostThreads) + ", not " +
               std::to_string(options.threads),
           "threads", "leave it at 0 to use every core that the process may use");
    }
    if (!(options.timeout >= 0)) {
      fail("E_INVALID_OPTION", "timeout must be a number of seconds, 0 or more", "timeout",
           "leave it at 0 for no limit");
    }
    int threads = options.threads ? options.threads : std::min(default_threads(), kMostThreads);
    loaded_ = std::make_unique<Loaded>(path, Options{threads, options.timeout, options.mmap});
  });
}

Status Model::try_run(const std::vector<View>& inputs, std::vector<Tensor>& outputs) const {
  return status_of([&] {
    if (!loaded_) {
      fail("E_LAUNCH_INVALID_ARGUMENT", "no model is loaded", "Model::run", "call load first");
    }
    outputs = loaded_->run(inputs);
  });
}

std::vector<TensorInfo> Model::inputs() const {
  if (!loaded_) return {};
  return describe(loaded_->artifact.inputs, loaded_->artifact.given);
}

std::vector<TensorInfo> Model::outputs() const {
  if (!loaded_) return {};
  return describe(loaded_->artifact.outputs, loaded_->artifact.returned);
}

std::string Model::target() const { return loaded_ ? loaded_->artifact.target : ""; }

}  // namespace tessera
