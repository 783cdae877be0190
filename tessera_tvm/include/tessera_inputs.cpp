// Checks the tensors of a call against the signature, as runtime/inputs.py does.
#include <algorithm>

#include "tessera_internal.h"

namespace tessera::detail {
namespace {

using std::to_string;

struct Size {  // a symbol's value, and the input and axis that gave it
  int64_t value;
  const Spec* source;
  size_t axis;
};

[[noreturn]] void refuse(const char* code, const Spec& spec, const std::string& problem,
                         const std::string& hint) {
  std::string input = "input '" + spec.name + "'";
  fail(code, input + " " + problem, input, hint);
}

std::string format_dim(const Dim& dim, const std::vector<Symbol>& symbols) {
  if (!dim.symbol) return dim.offset < 0 ? "?" : to_string(dim.offset);
  std::string text = (dim.scale == 1 ? "" : to_string(dim.scale) + "*") + symbols[*dim.symbol].name;
  return dim.offset ? text + (dim.offset > 0 ? "+" : "") + to_string(dim.offset) : text;
}

void check_memory(const Spec& spec, const View& input) {
  if (input.dtype != spec.dtype) {
    refuse("E_LAUNCH_INVALID_DTYPE", spec,
           "must have dtype " + spec.dtype + ", but it has " + input.dtype,
           "convert it, or compile the model for " + input.dtype);
  }
  std::optional<size_t> bytes = byte_count(spec, input.shape);
  if (!bytes) {
    refuse("E_LAUNCH_INVALID_SHAPE", spec, "has the impossible shape " + format_shape(input.shape),
           "give the size of each dimension");
  }
  if (size_t given = input.data ? input.bytes : 0; given != *bytes) {
    refuse("E_LAUNCH_INVALID_ARGUMENT", spec,
           "has " + to_string(given) + " bytes, but " + spec.dtype + format_shape(input.shape) +
               " takes " + to_string(*bytes),
           "give as many elements as the shape has");
  }
}

// Checks a shape, and enters the values that it gives to symbols.
void bind(const Spec& spec, const Shape& shape, const std::vector<Symbol>& symbols,
          std::vector<Size>& sizes) {
  auto wrong = [&](const std::string& reason, const std::string& hint) {
    auto wanted = joined(spec.shape, [&](const Dim& dim) { return format_dim(dim, symbols); });
    refuse("E_LAUNCH_INVALID_SHAPE", spec,
           "must have shape [" + wanted + "], but it has " + format_shape(shape) + reason, hint);
  };
  const char* fixed = "to accept several sizes, compile with dynamic_shapes";
  if (shape.size() != spec.shape.size()) wrong("", fixed);
  for (size_t axis = 0; axis < shape.size(); axis++) {
    const Dim& dim = spec.shape[axis];
    if (!dim.symbol) {
      if (dim.offset >= 0 && dim.offset != shape[axis]) wrong("", fixed);
      continue;
    }
    const Symbol& symbol = symbols[*dim.symbol];
    int64_t scaled;
    if (__builtin_sub_overflow(shape[axis], dim.offset, &scaled) || !dim.scale ||
        scaled % dim.scale) {
      wrong(": no whole " + symbol.name + " fits axis " + to_string(axis), "pad or cut that axis");
    }
    int64_t value = scaled / dim.scale;
    Size& known = sizes[*dim.symbol];
    if (!known.source) known = {value, &spec, axis};
    if (value != known.value) {
      wrong(": axis " + to_string(axis) + " makes " + symbol.name + " " + to_string(value) +
                ", and axis " + to_string(known.axis) + " of '" + known.source->name +
                "' makes it " + to_string(known.value),
            "give the two axes sizes that agree");
    }
    if (value < symbol.low || value > symbol.high) {
      std::string low = to_string(symbol.low), high = to_string(symbol.high);
      auto allowed = symbol.high == INT64_MAX ? "at least " + low : "from " + low + " to " + high;
      wrong(": " + symbol.name + " must be " + allowed + ", not " + to_string(value),
            "compile the model with a wider range for " + symbol.name);
    }
  }
}

void check_overwritable(const Artifact& artifact, const std::vector<View>& inputs, size_t at) {
  auto wrong = [&](const std::string& problem) {
    std::string input = "input '" + artifact.inputs[artifact.given[at]].name + "'";
    fail("E_LAUNCH_BAD_LAYOUT", "the model modifies " + input + " in place, but it " + problem,
         input, "pass a copy");
  };
  auto start = [&](size_t index) { return reinterpret_cast<uintptr_t>(inputs[index].data); };
  auto end = [&](size_t index) { return start(index) + inputs[index].bytes; };
  for (size_t other = 0; other < inputs.size(); other++) {
    if (other != at && std::max(start(at), start(other)) < std::min(end(at), end(other))) {
      wrong("shares memory with input '" + artifact.inputs[artifact.given[other]].name + "'");
    }
  }
  if (inputs[at].bytes && !inputs[at].writable) wrong("is read-only");
}

}  // namespace

std::string format_shape(const Shape& shape) {
  return "[" + joined(shape, [](int64_t size) { return to_string(size); }) + "]";
}

std::optional<size_t> byte_count(const Spec& spec, const Shape& shape) {
  int64_t bytes = static_cast<int64_t>(spec.itemsize);
  for (int64_t size : shape) {  // an empty axis does not excuse the others: strides would overflow
    if (size < 0 || __builtin_mul_overflow(bytes, size ? size : 1, &bytes)) return std::nullopt;
  }
  return std::count(shape.begin(), shape.end(), 0) ? 0 : static_cast<size_t>(bytes);
}

Shape check_inputs(const Artifact& artifact, const std::vector<View>& inputs,
                   const std::map<size_t, Tensor>& state) {
  const std::vector<size_t>& given = artifact.given;
  if (inputs.size() != given.size()) {
    auto names = joined(given, [&](size_t index) { return artifact.inputs[index].name; });
    fail("E_LAUNCH_INVALID_ARGUMENT",
         "expected " + to_string(given.size()) + " inputs, but got " + to_string(inputs.size()),
         "model " + artifact.name, "call it with {" + names + "}");
  }
  std::vector<Size> sizes;
  for (const Symbol& symbol : artifact.symbols) sizes.push_back({symbol.low, nullptr, 0});
  for (size_t at = 0; at < inputs.size(); at++) {
    check_memory(artifact.inputs[given[at]], inputs[at]);
    bind(artifact.inputs[given[at]], inputs[at].shape, artifact.symbols, sizes);
  }
  for (const auto& [index, tensor] : state) {
    bind(artifact.inputs[index], tensor.shape, artifact.symbols, sizes);
  }
  for (const auto& update : artifact.updates) {
    for (size_t at = 0; at < inputs.size(); at++) {
      if (given[at] == update.second) check_overwritable(artifact, inputs, at);
    }
  }
  Shape values;
  for (const Size& size : sizes) values.push_back(size.value);
  return values;
}

}  // namespace tessera::detail
