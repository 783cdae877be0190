// Implements tessera::Model, the counterpart of runtime/model.py.
#include <cstring>

#include "tessera_internal.h"

namespace tessera {
namespace {

using namespace detail;

constexpr size_t kAlignment = 64;

// Allocates a tensor, and copies `source` into it unless that is null.
Tensor allocate(const TensorSpec& spec, const Shape& shape, const void* source = nullptr) {
  auto place = [&] { return "tensor '" + spec.name + "'"; };
  if (std::any_of(shape.begin(), shape.end(), [](int64_t size) { return size < 0; })) {
    fail(shared::impossible_output, place(), {{"name", spec.name}, {"shape", format_shape(shape)}});
  }
  // Linux may promise more memory than the machine has, and kill the process when it is used.
  static const size_t limit = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  Tensor tensor{spec.name, spec.dtype, shape, byte_count(spec, shape).value_or(SIZE_MAX), nullptr};
  if (tensor.bytes < limit) {
    size_t padded = (tensor.bytes / kAlignment + 1) * kAlignment;
    tensor.memory.reset(std::aligned_alloc(kAlignment, padded));
  }
  if (!tensor.memory) {
    fail(shared::out_of_memory, place(), {{"what", place() + " of shape " + format_shape(shape)}});
  }
  if (source) std::memcpy(tensor.memory.get(), source, tensor.bytes);
  return tensor;
}

std::vector<TensorInfo> describe(const std::vector<TensorSpec>& specs,
                                 const std::vector<size_t>& indices) {
  std::vector<TensorInfo> infos;
  for (size_t index : indices) {
    TensorInfo& info = infos.emplace_back(TensorInfo{specs[index].name, specs[index].dtype, {}});
    for (const Dim& dim : specs[index].shape) info.shape.push_back(dim.symbol ? -1 : dim.offset);
  }
  return infos;
}

// No exception may leave, since the caller may be compiled without exceptions.
template <class Action>
Status status_of(Action action) {
  try {
    action();
    return {};
  } catch (const TesseraException& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {"E_OOM", "out of memory", "the C++ API", "free memory"};  // too short to allocate
  } catch (const std::exception& error) {
    return {"E_UNKNOWN", error.what(), "the C++ API", "check the limits of this process"};
  }
}

}  // namespace

class Model::Loaded {
 public:
  Loaded(const std::string& path, const Options& options)
      : artifact(read_artifact(path, options.mmap)), library_(artifact, options) {
    for (const auto& [index, shape, bytes] : artifact.state) {
      state_.emplace(index, allocate(artifact.inputs[index], shape, bytes.data()));
    }
  }

  std::vector<Tensor> run(const std::vector<View>& inputs) {
    std::unique_lock<std::mutex> lock(state_mutex_, std::defer_lock);
    if (!artifact.state.empty()) lock.lock();
    Shape sizes = check_inputs(artifact, inputs, state_);
    std::vector<void*> addresses(artifact.inputs.size());
    std::vector<Tensor> copies;  // of the inputs that are unaligned, or null because they are empty
    for (size_t at = 0; at < inputs.size(); at++) {
      const TensorSpec& spec = artifact.inputs[artifact.given[at]];
      void* data = const_cast<void*>(inputs[at].data);
      if (!data || reinterpret_cast<uintptr_t>(data) % spec.itemsize) {
        data = copies.emplace_back(allocate(spec, inputs[at].shape, data)).memory.get();
      }
      addresses[artifact.given[at]] = data;
    }
    for (const auto& [index, tensor] : state_) addresses[index] = tensor.memory.get();
    return commit(inputs, call(addresses, sizes));
  }

  const Artifact artifact;

 private:
  std::vector<Tensor> call(std::vector<void*>& inputs, Shape& sizes) {
    const std::vector<TensorSpec>& specs = artifact.outputs;
    std::vector<size_t> ends = {0};  // where each output's dimensions end in `dims`
    for (const TensorSpec& spec : specs) ends.push_back(ends.back() + spec.shape.size());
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
      if (contains(shape, shared::data_dependent)) continue;
      tensors[n] = allocate(specs[n], shape);
      outputs[n] = tensors[n].memory.get();
    }
    library_.run(*frame);
    for (size_t n = 0; n < specs.size(); n++) {  // data-dependent outputs are in the frame's heap
      if (!tensors[n].memory) tensors[n] = allocate(specs[n], shape_of(n), outputs[n]);
    }
    return tensors;
  }

  // Applies the updates to the inputs and the state, and returns the results. Everything that can
  // fail comes before the first write.
  std::vector<Tensor> commit(const std::vector<View>& inputs, std::vector<Tensor> outputs) {
    std::vector<std::tuple<const void*, const void*, size_t>> copies;  // target, source, bytes
    std::vector<size_t> moved = artifact.returned;  // the results, and then the resized state
    std::vector<Tensor*> resized;
    for (const auto& [output, input] : artifact.updates) {
      const TensorSpec& spec = artifact.inputs[input];
      auto copy_to = [&, &value = outputs[output]](const void* target, size_t bytes) {
        if (bytes != value.bytes) damaged(artifact.path, "'" + spec.name + "' changes its size");
        if (bytes) copies.emplace_back(target, value.memory.get(), bytes);
      };
      for (size_t at = 0; at < inputs.size(); at++) {
        if (artifact.given[at] != input) continue;
        copy_to(inputs[at].data, inputs[at].data ? inputs[at].bytes : 0);
      }
      if (!state_.count(input)) continue;
      if (std::all_of(spec.shape.begin(), spec.shape.end(), [](Dim x) { return x.is_static(); })) {
        copy_to(state_[input].memory.get(), state_[input].bytes);
      } else {
        moved.push_back(output);
        resized.push_back(&state_[input]);
      }
    }
    std::vector<Tensor> owned;  // if an output has several owners, all but the last get a copy
    for (auto index = moved.begin(); index != moved.end(); ++index) {
      Tensor& value = outputs[*index];
      bool is_last = std::find(index + 1, moved.end(), *index) == moved.end();
      const TensorSpec& spec = artifact.outputs[*index];
      owned.push_back(is_last ? std::move(value) : allocate(spec, value.shape, value.memory.get()));
    }
    for (auto [to, from, bytes] : copies) std::memcpy(const_cast<void*>(to), from, bytes);
    size_t result_count = artifact.returned.size();
    for (size_t n = 0; n < resized.size(); n++) *resized[n] = std::move(owned[result_count + n]);
    owned.resize(result_count);
    return owned;
  }

  ForkSafeMutex state_mutex_;  // before `library_`, whose own mutex is locked second
  Library library_;
  std::map<size_t, Tensor> state_;  // by the index of an input
};

Model::Model() noexcept = default;
Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

Status Model::try_load(const std::string& path, const Options& options) {
  return status_of([&] {
    if (options.threads < 0 || options.threads > shared::max_threads) {
      fail("E_INVALID_OPTION",
           "threads must be from 0 to " + to_string(shared::max_threads) + ", not " +
               to_string(options.threads),
           "threads", "leave it at 0 to use every core that the process may use");
    }
    if (!(options.timeout >= 0)) {
      fail("E_INVALID_OPTION", "timeout must be a number of seconds, 0 or more", "timeout",
           "leave it at 0 for no limit");
    }
    if (contains(path, '\0')) {
      fail("E_INVALID_OPTION", "the path holds a null byte", "path", "give the name of a file");
    }
    int threads = options.threads;
    if (!threads) threads = std::min<int>(default_threads(), shared::max_threads);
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
