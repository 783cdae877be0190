// Parses the JSON header of a .tessera file, which docs/artifact.md describes.
#include <nlohmann/json.hpp>

#include "tessera_internal.h"

namespace tessera::detail {
namespace {

using Json = nlohmann::json;

constexpr int kMaxDepth = 1000;  // of nested arrays and objects, which are walked recursively

void require(bool holds) {
  if (!holds) throw std::out_of_range("the header contradicts itself");
}

// Python's JSON also has NaN and Infinity, and lone surrogates in file names that are not UTF-8.
// A call depends on neither, so this overwrites them with something that the parser accepts.
std::string standard_json(std::string text) {
  auto has = [&](size_t at, std::string_view word) { return !text.compare(at, word.size(), word); };
  auto is_surrogate = [&](size_t at, std::string_view digits) {
    return has(at, "\\ud") && digits.find(text.at(at + 3)) != digits.npos;
  };
  bool quoted = false;
  int64_t depth = 0;
  for (size_t at = 0; at < text.size(); at++) {
    if (text[at] == '"') {
      quoted = !quoted;
    } else if (text[at] == '\\') {
      if (is_surrogate(at, "89ab") && is_surrogate(at + 6, "cdef")) {
        at += 6;
      } else if (is_surrogate(at, "89abcdef")) {
        text.replace(at, 6, "\\ufffd");
      }
      at++;
    } else if (!quoted) {
      depth += (text[at] == '[' || text[at] == '{') - (text[at] == ']' || text[at] == '}');
      require(depth <= kMaxDepth);
      if (text[at] == 'N' && has(at, "NaN")) text.replace(at, 3, "0  ");
      if (text[at] == 'I' && has(at, "Infinity")) text.replace(at, 8, "0       ");
    }
  }
  return text;
}

// The parser would also convert a float, which is undefined behaviour if it is out of range.
int64_t integer(const Json& number) {
  require(number.is_number_integer());
  require(!number.is_number_unsigned() || number.get<uint64_t>() <= INT64_MAX);
  return number;
}

size_t index_into(const std::vector<TensorSpec>& specs, const Json& index) {
  require(static_cast<size_t>(integer(index)) < specs.size());
  return index;
}

// The first number in a dtype's name is its width in bits. An element takes at least a byte.
size_t itemsize_of(const std::string& dtype) {
  size_t digits = dtype.find_first_of("0123456789");
  return digits == dtype.npos ? 1 : std::max<size_t>(std::stoul(dtype.substr(digits)) / 8, 1);
}

Dim read_dim(const Json& dim, const std::vector<Symbol>& symbols) {
  if (!dim.is_object()) return {std::nullopt, 0, dim.is_null() ? -1 : integer(dim)};
  const Json& fields = dim.at("SymbolicDim");
  for (size_t index = 0; index < symbols.size(); index++) {
    if (fields.at(0) != symbols[index].name) continue;
    require(integer(fields.at(1)) != 0);
    return {index, fields.at(1), integer(fields.at(2))};
  }
  return {std::nullopt, 0, -1};  // no input decides this dimension of an output
}

std::vector<TensorSpec> read_specs(const Json& records, const std::vector<Symbol>& symbols) {
  std::vector<TensorSpec> specs;
  for (const Json& record : records) {
    const Json& fields = record.at("TensorSpec");
    specs.push_back({fields.at(0), fields.at(1), itemsize_of(fields.at(1)), {}});
    for (const Json& dim : fields.at(2)) specs.back().shape.push_back(read_dim(dim, symbols));
  }
  return specs;
}

void add_leaves(const Json& tree, const std::vector<TensorSpec>& specs,
                std::vector<size_t>& leaves) {
  const Json& fields = tree.at("Tree");
  std::string kind = fields.at(0);
  if (kind == "tensor" || kind == "number" || kind == "complex") {
    leaves.push_back(index_into(specs, fields.at(1)));
  }
  for (const Json& child : fields.at(2)) add_leaves(child, specs, leaves);
}

// Formats a location as `Location` in base/errors.py does.
std::string read_location(const Json& fields) {
  std::string text = fields.at(0), module = fields.at(2), node = fields.at(3);
  int64_t line = integer(fields.at(1));
  if (line) text += ":" + to_string(line);
  if (!module.empty()) text += text.empty() ? module : " in " + module;
  if (!node.empty() && !line) text += (text.empty() ? "node " : " node ") + node;
  return text;
}

Site read_site(const Json& fields) {
  std::string kernel = fields.at(0);
  const Json& places = fields.at(1);
  auto where = places.empty() ? "kernel " + kernel : read_location(places.at(0).at("Location"));
  return {kernel, where, fields.at(2), fields.at(3), fields.at(4)};
}

bool is_collective(const Site& site) {
  auto kinds = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"};
  return contains(kinds, site.kernel);
}

void read_variant(const Json& header, std::string_view file, Artifact& artifact) {
  auto section = [&](const Json& place) {
    size_t offset = static_cast<size_t>(integer(place.at(0)));
    std::string_view bytes = file.substr(offset, static_cast<size_t>(integer(place.at(1))));
    require(place.at(1) == bytes.size());
    return bytes;
  };
  const Json& signature = header.at("signature").at("Signature");
  for (const Json& record : signature.at(4)) {
    const Json &fields = record.at("Symbol"), &high = fields.at(2);
    artifact.symbols.push_back({fields.at(0), integer(fields.at(1)), std::nullopt});
    if (high.is_number_integer() && high.get<double>() < 0x1p63) {
      artifact.symbols.back().high = integer(high);
    }
  }
  artifact.inputs = read_specs(signature.at(0), artifact.symbols);
  artifact.outputs = read_specs(signature.at(1), artifact.symbols);
  for (const Json& parameter : signature.at(2)) {
    add_leaves(parameter.at("Parameter").at(1), artifact.inputs, artifact.given);
  }
  add_leaves(signature.at(3), artifact.outputs, artifact.returned);
  // A C++ caller has no containers to update, so it gets their new contents after the results.
  for (const Json& assignment : signature.size() > 9 ? signature[9] : Json::array()) {
    std::vector<size_t> leaves;
    add_leaves(assignment.at("Assignment").at(1), artifact.outputs, leaves);
    for (size_t leaf : leaves) {
      if (!contains(artifact.returned, leaf)) artifact.returned.push_back(leaf);
    }
  }
  std::vector<bool> has_source(artifact.inputs.size());  // or the code would get a null pointer
  for (size_t input : artifact.given) has_source[input] = true;
  for (const Json& pair : signature.at(5)) {
    size_t number = artifact.state.size(), input = index_into(artifact.inputs, pair.at(0));
    Shape shape;
    for (const Dim& dim : artifact.inputs[input].shape) shape.push_back(dim.offset);
    if (header.contains("state_shapes")) {
      shape.clear();
      for (const Json& size : header["state_shapes"].at(number)) shape.push_back(integer(size));
    }
    std::string_view bytes = section(header.at("state").at(number));
    require(byte_count(artifact.inputs[input], shape) == bytes.size());
    artifact.state.push_back({input, shape, bytes});
    has_source[input] = true;
  }
  require(!contains(has_source, false));
  for (const Json& pair : signature.at(6)) {
    artifact.updates.emplace_back(index_into(artifact.outputs, pair.at(0)),
                                  index_into(artifact.inputs, pair.at(1)));
  }
  for (const Json& site : header.at("sites")) artifact.sites.push_back(read_site(site.at("Site")));
  bool has_share = signature.size() > 8 && !signature[8].is_null();
  if (has_share || std::any_of(artifact.sites.begin(), artifact.sites.end(), is_collective)) {
    fail("E_TOPOLOGY", "the model is one rank's part of a distributed job", artifact.path,
         "call it from Python, as that rank");
  }
  artifact.name = header.at("name");
  artifact.library = section(header.at("library"));
  artifact.weights = section(header.at("weights"));
  require((artifact.weights.data() - file.data()) % shared::weight_alignment == 0);
  artifact.arena_bytes = integer(header.at("arena_bytes"));
}

// Returns the first variant that this CPU can run, since the file has them best first. If there is
// none, the error is about the least demanding one.
const Json& choose_variant(const Json& variants, Artifact& artifact) {
  std::vector<Machine> machines;
  for (const Json& variant : variants) {
    const Json& fields = variant.at("machine").at("Machine");
    machines.push_back({fields.at(0), fields.at(1), fields.at(2)});
    artifact.target = "cpu:" + machines.back().name;
    if (incompatibility(machines.back()).empty()) return variant;
  }
  auto native = std::find_if(machines.rbegin(), machines.rend(), is_native);
  const Machine& nearest = native == machines.rend() ? machines.at(0) : *native;
  std::string names = join(machines, [](const Machine& machine) { return machine.name; });
  fail(shared::wrong_machine, "target " + nearest.name,
       {{"machines", names}, {"reason", incompatibility(nearest)}});
}

}  // namespace

void read_header(std::string_view file, size_t offset, uint32_t version, Artifact& artifact) {
  const std::string& path = artifact.path;
  try {
    // The checksum leaves out the prefix, so the header has to agree with that.
    require(file.at(offset) == '{');
    Json header = Json::parse(standard_json(std::string(file.substr(offset))));
    bool has_variants = header.contains("variants"), is_gpu = header.contains("device");
    const Json& first = has_variants ? header["variants"].at(0) : header;
    if (version != (first.contains("state_shapes") ? 4u : has_variants ? 3u : is_gpu ? 2u : 1u)) {
      damaged(path, "its contents are not of format version " + to_string(version));
    }
    if (is_gpu) {
      std::string vendor = header["device"].at("vendor"), arch = header["device"].at("arch");
      fail("E_ARTIFACT_WRONG_MACHINE",
           "the model was compiled for the GPU " + vendor + ":" + arch +
               ", but the C++ API runs models on the CPU",
           path, "load it from Python, or compile it for a CPU");
    }
    Json variants = has_variants ? std::move(header["variants"]) : Json::array({std::move(header)});
    read_variant(choose_variant(variants, artifact), file, artifact);
  } catch (const Json::exception&) {
    damaged(path, "its header cannot be read");
  } catch (const std::logic_error&) {
    damaged(path, "its header cannot be read");
  }
}

}  // namespace tessera::detail
