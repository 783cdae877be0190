// Gathers the facts about a call's tensors, and applies the checks of tessera_checks.def to them.
#include "tessera_internal.h"

namespace tessera::detail {
namespace {

// A symbol's value, and the first input and axis that gave it.
struct SymbolValue {
  int64_t value;
  const TensorSpec* source;
  size_t axis;
};

std::string place_of(const TensorSpec& spec) { return "input '" + spec.name + "'"; }

std::string format_dims(const std::vector<Dim>& shape, const std::vector<Symbol>& symbols) {
  auto format = [&](const Dim& dim) -> std::string {
    if (!dim.symbol) return dim.offset < 0 ? "?" : to_string(dim.offset);
    auto text = (dim.scale == 1 ? "" : to_string(dim.scale) + "*") + symbols[*dim.symbol].name;
    return dim.offset ? text + (dim.offset > 0 ? "+" : "") + to_string(dim.offset) : text;
  };
  return "[" + join(shape, format) + "]";
}

// Unlike an array in Python, a View can have a shape that its memory does not back.
void check_memory(const TensorSpec& spec, const View& input) {
  std::optional<size_t> bytes = byte_count(spec, input.shape);
  size_t given = input.data ? input.bytes : 0;
  if (bytes == given) return;
  std::string place = place_of(spec), shape = format_shape(input.shape);
  if (!bytes) {
    fail("E_LAUNCH_INVALID_SHAPE", place + " has the impossible shape " + shape, place,
         "give the size of each dimension");
  }
  fail("E_LAUNCH_INVALID_ARGUMENT",
       place + " has " + to_string(given) + " bytes, but " + spec.dtype + shape + " takes " +
           to_string(*bytes),
       place, "give as many elements as the shape has");
}

// Checks a shape, and records the values that it gives to symbols.
void bind_shape(const TensorSpec& spec, const Shape& shape, const std::vector<Symbol>& symbols,
                std::vector<SymbolValue>& values) {
  auto refuse = [&](const shared::Error& error, auto... details) {
    fail(error, place_of(spec),
         {{"name", spec.name}, {"wanted", format_dims(spec.shape, symbols)},
          {"shape", format_shape(shape)}, details...});
  };
  if (auto error = shared::check_rank(shape.size(), spec.shape.size())) refuse(*error);
  for (size_t axis = 0; axis < shape.size(); axis++) {
    const Dim& dim = spec.shape[axis];
    if (dim.is_static()) {
      if (auto error = shared::check_static_axis(shape[axis], dim.offset)) refuse(*error);
    }
    if (!dim.symbol) continue;
    const Symbol& symbol = symbols[*dim.symbol];
    int64_t scaled, high = symbol.high.value_or(0);
    if (__builtin_sub_overflow(shape[axis], dim.offset, &scaled)) refuse(shared::wrong_shape);
    int64_t value = scaled / dim.scale;
    SymbolValue& first = values[*dim.symbol];
    if (!first.source) first = {value, &spec, axis};
    if (auto error = shared::check_symbolic_axis(value, scaled % dim.scale, first.value, symbol.low,
                                                 high, symbol.high.has_value())) {
      using std::pair;
      refuse(*error, pair{"symbol", symbol.name}, pair{"axis", to_string(axis)},
             pair{"value", to_string(value)}, pair{"low", to_string(symbol.low)},
             pair{"high", to_string(high)}, pair{"first", to_string(first.value)},
             pair{"first_name", first.source->name}, pair{"first_axis", to_string(first.axis)});
    }
  }
}

void check_modified_input(const Artifact& artifact, const std::vector<View>& inputs, size_t at) {
  auto start = [&](size_t n) { return reinterpret_cast<uintptr_t>(inputs[n].data); };
  auto end = [&](size_t n) { return start(n) ? start(n) + inputs[n].bytes : 0; };
  if (start(at) == end(at)) return;
  const TensorSpec *spec = &artifact.inputs[artifact.given[at]], *other = nullptr;
  for (size_t n = 0; n < inputs.size() && !other; n++) {
    bool overlaps = std::max(start(at), start(n)) < std::min(end(at), end(n));
    if (n != at && overlaps) other = &artifact.inputs[artifact.given[n]];
  }
  if (auto error = shared::check_modified_input(other != nullptr, inputs[at].writable, false)) {
    fail(*error, place_of(*spec), {{"name", spec->name}, {"other", other ? other->name : ""}});
  }
}

}  // namespace

std::string format_shape(const Shape& shape) {
  return "[" + join(shape, [](int64_t size) { return to_string(size); }) + "]";
}

std::optional<size_t> byte_count(const TensorSpec& spec, const Shape& shape) {
  int64_t bytes = static_cast<int64_t>(spec.itemsize);
  for (int64_t size : shape) {  // even in an empty tensor, the strides must not overflow
    if (size < 0 || __builtin_mul_overflow(bytes, size ? size : 1, &bytes)) return std::nullopt;
  }
  return contains(shape, 0) ? 0 : static_cast<size_t>(bytes);
}

Shape check_inputs(const Artifact& artifact, const std::vector<View>& inputs,
                   const std::map<size_t, Tensor>& state) {
  const std::vector<size_t>& given = artifact.given;
  if (inputs.size() != given.size()) {
    auto names = join(given, [&](size_t index) { return artifact.inputs[index].name; });
    fail("E_LAUNCH_INVALID_ARGUMENT",
         "expected " + to_string(given.size()) + " inputs, but got " + to_string(inputs.size()),
         "model " + artifact.name, "call it with {" + names + "}");
  }
  std::vector<SymbolValue> values;
  for (const Symbol& symbol : artifact.symbols) values.push_back({symbol.low, nullptr, 0});
  for (size_t at = 0; at < inputs.size(); at++) {
    const TensorSpec& spec = artifact.inputs[given[at]];
    if (auto error = shared::check_dtype(inputs[at].dtype, spec.dtype)) {
      fail(*error, place_of(spec),
           {{"name", spec.name}, {"wanted", spec.dtype}, {"dtype", inputs[at].dtype}, {"how", ""}});
    }
    check_memory(spec, inputs[at]);
    bind_shape(spec, inputs[at].shape, artifact.symbols, values);
  }
  for (const auto& [index, tensor] : state) {
    bind_shape(artifact.inputs[index], tensor.shape, artifact.symbols, values);
  }
  for (const auto& update : artifact.updates) {
    for (size_t at = 0; at < inputs.size(); at++) {
      if (given[at] == update.second) check_modified_input(artifact, inputs, at);
    }
  }
  Shape sizes;
  for (const SymbolValue& symbol : values) sizes.push_back(symbol.value);
  return sizes;
}

}  // namespace tessera::detail
