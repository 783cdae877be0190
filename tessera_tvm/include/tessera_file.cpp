// Reads the .tessera file, as runtime/container.py does.
#include <algorithm>
#include <cstring>
#include <exception>
#include <nlohmann/json.hpp>

#include "tessera_image.h"

namespace tessera::detail {
namespace {

using Json = nlohmann::json;
using std::to_string;

constexpr std::string_view kMagic = "\x89TESSERA";
constexpr uint32_t kNewestVersion = 4;

Prefix read_prefix(Image& image, const std::string& path) {
  std::string_view file = image.bytes();
  Prefix prefix;
  image.fetch(0, std::min(file.size(), sizeof prefix));
  if (file.substr(0, kMagic.size()) != kMagic.substr(0, file.size())) image.refuse_foreign();
  std::string size = to_string(file.size()) + " bytes";
  if (file.size() < sizeof prefix) damaged(path, "it is truncated to " + size);
  std::memcpy(&prefix, file.data(), sizeof prefix);
  if (prefix.version < 1 || prefix.version > kNewestVersion) {
    fail("E_ARTIFACT_INVALID",
         path + " has format version " + to_string(prefix.version) +
             ", but this release reads up to version " + to_string(kNewestVersion),
         path, "compile the model again, or load it with the release that saved it");
  }
  if (file.size() != prefix.size) {
    std::string fault = file.size() < prefix.size ? "truncated" : "too long";
    damaged(path, "it is " + fault + ", with " + size + " in place of " + to_string(prefix.size));
  }
  return prefix;
}

// Python's JSON also has NaN and Infinity, and lone surrogates in file names that are not UTF-8.
// A call depends on neither, so they are overwritten.
std::string standard_json(std::string text) {
  auto has = [&](size_t at, std::string_view word) { return !text.compare(at, word.size(), word); };
  auto is_half = [&](size_t at, std::string_view digits) {
    return has(at, "\\ud") && digits.find(text.at(at + 3)) != digits.npos;
  };
  bool quoted = false;
  for (size_t at = 0; at < text.size(); at++) {
    if (text[at] == '"') {
      quoted = !quoted;
    } else if (text[at] == '\\') {
      if (is_half(at, "89ab") && is_half(at + 6, "cdef")) {
        at += 6;
      } else if (is_half(at, "89abcdef")) {
        text.replace(at, 6, "\\ufffd");
      }
      at++;
    } else if (!quoted && (text[at] == 'N' || text[at] == 'I')) {
      for (std::string_view word : {"NaN", "Infinity"}) {
        if (has(at, word)) text.replace(at, word.size(), "0");
      }
    }
  }
  return text;
}

void require(bool holds) {
  if (!holds) throw std::out_of_range("the header contradicts itself");
}

size_t index_into(const std::vector<Spec>& specs, const Json& index) {
  require(index.get<size_t>() < specs.size());
  return index;
}

// The first number in a dtype's name is its bits. Narrower types than a byte take a whole one.
size_t itemsize_of(const std::string& dtype) {
  size_t digits = dtype.find_first_of("0123456789");
  return digits == dtype.npos ? 1 : std::max<size_t>(std::stoul(dtype.substr(digits)) / 8, 1);
}

Dim read_dim(const Json& dim, const std::vector<Symbol>& symbols) {
  if (!dim.is_object()) return {std::nullopt, 0, dim.is_null() ? -1 : dim.get<int64_t>()};
  const Json& fields = dim.at("SymbolicDim");
  for (size_t index = 0; index < symbols.size(); index++) {
    if (fields.at(0) == symbols[index].name) return {index, fields.at(1), fields.at(2)};
  }
  return {std::nullopt, 0, -1};  // a size of an output, which no input decides
}

std::vector<Spec> read_specs(const Json& records, const std::vector<Symbol>& symbols) {
  std::vector<Spec> specs;
  for (const Json& record : records) {
    const Json& fields = record.at("TensorSpec");
    specs.push_back({fields.at(0), fields.at(1), itemsize_of(fields.at(1)), {}});
    for (const Json& dim : fields.at(2)) specs.back().shape.push_back(read_dim(dim, symbols));
  }
  return specs;
}

void add_leaves(const Json& tree, const std::vector<Spec>& specs, std::vector<size_t>& leaves) {
  const Json& fields = tree.at("Tree");
  std::string kind = fields.at(0);
  if (kind == "tensor" || kind == "number" || kind == "complex") {
    leaves.push_back(index_into(specs, fields.at(1)));
  }
  for (const Json& child : fields.at(2)) add_leaves(child, specs, leaves);
}

// As `Location` in errors.py prints it.
std::string read_location(const Json& fields) {
  std::string text = fields.at(0), module = fields.at(2), node = fields.at(3);
  int64_t line = fields.at(1);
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
  return std::count(kinds.begin(), kinds.end(), site.kernel);
}

void read_variant(const Json& header, std::string_view file, Artifact& artifact) {
  auto section = [&](const Json& place) {
    std::string_view bytes = file.substr(place.at(0), place.at(1));
    require(place.at(1) == bytes.size());
    return bytes;
  };
  const Json& signature = header.at("signature").at("Signature");
  for (const Json& record : signature.at(4)) {
    const Json &fields = record.at("Symbol"), &high = fields.at(2);
    bool is_bounded = high.is_number_integer() && high.get<uint64_t>() < INT64_MAX;
    artifact.symbols.push_back(
        {fields.at(0), fields.at(1), is_bounded ? high.get<int64_t>() : INT64_MAX});
  }
  artifact.inputs = read_specs(signature.at(0), artifact.symbols);
  artifact.outputs = read_specs(signature.at(1), artifact.symbols);
  for (const Json& parameter : signature.at(2)) {
    add_leaves(parameter.at("Parameter").at(1), artifact.inputs, artifact.given);
  }
  add_leaves(signature.at(3), artifact.outputs, artifact.returned);
  // A caller has no containers to update, so it gets their new contents after the results.
  for (const Json& assignment : signature.size() > 9 ? signature[9] : Json::array()) {
    std::vector<size_t> leaves, &returned = artifact.returned;
    add_leaves(assignment.at("Assignment").at(1), artifact.outputs, leaves);
    for (size_t leaf : leaves) {
      if (!std::count(returned.begin(), returned.end(), leaf)) returned.push_back(leaf);
    }
  }
  for (const Json& pair : signature.at(5)) {
    size_t number = artifact.state.size(), input = index_into(artifact.inputs, pair.at(0));
    Shape shape;
    for (const Dim& dim : artifact.inputs[input].shape) shape.push_back(dim.offset);
    if (header.contains("state_shapes")) shape = header["state_shapes"].at(number).get<Shape>();
    artifact.state.push_back({input, shape, section(header.at("state").at(number))});
  }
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
  artifact.arena_bytes = header.at("arena_bytes");
}

// The variants come best first. If none fits, the error is about the one that asks least.
const Json& choose(const Json& variants, Artifact& artifact) {
  std::vector<Machine> machines;
  for (const Json& variant : variants) {
    const Json& fields = variant.at("machine").at("Machine");
    machines.push_back({fields.at(0), fields.at(1), fields.at(2)});
    artifact.target = "cpu:" + machines.back().name;
    if (obstacle(machines.back()).empty()) return variant;
  }
  auto native = std::find_if(machines.rbegin(), machines.rend(), is_native);
  const Machine& nearest = native == machines.rend() ? machines.at(0) : *native;
  std::string names = joined(machines, [](const Machine& machine) { return machine.name; });
  fail("E_ARTIFACT_WRONG_MACHINE",
       "the model was compiled for " + names + ", but " + obstacle(nearest),
       "target " + nearest.name,
       "run it on a machine of that kind, or add this CPU to its targets");
}

void read_header(std::string_view file, const Prefix& prefix, Artifact& artifact) {
  const std::string& path = artifact.path;
  try {
    // The checksum leaves out the prefix, so the header has to agree with that.
    require(file.at(prefix.header) == '{');
    Json header = Json::parse(standard_json(std::string(file.substr(prefix.header))));
    bool is_several = header.contains("variants"), is_gpu = header.contains("device");
    uint32_t version = is_several ? 3 : is_gpu ? 2 : 1;
    if ((is_several ? header["variants"].at(0) : header).contains("state_shapes")) version = 4;
    if (version != prefix.version) {
      damaged(path, "its contents are not of format version " + to_string(prefix.version));
    }
    if (is_gpu) {
      std::string vendor = header["device"].at("vendor"), arch = header["device"].at("arch");
      fail("E_ARTIFACT_WRONG_MACHINE",
           "the model was compiled for the GPU " + vendor + ":" + arch +
               ", but the C++ API runs models on the CPU",
           path, "load it from Python, or compile it for a CPU");
    }
    Json variants = is_several ? std::move(header["variants"]) : Json::array({header});
    read_variant(choose(variants, artifact), file, artifact);
  } catch (const Json::exception&) {
    damaged(path, "its header cannot be read");
  } catch (const std::logic_error&) {
    damaged(path, "its header cannot be read");
  }
}

}  // namespace

Artifact read_artifact(const std::string& path, bool shared) {
  Artifact artifact;
  artifact.path = path;
  Image image(path, shared, artifact.mapping);
  Prefix prefix = read_prefix(image, path);
  // The header says which sections to keep, so it comes first. A wrong checksum outranks its faults.
  size_t header = std::clamp<uint64_t>(prefix.header, sizeof prefix, prefix.size);
  image.fetch(header, prefix.size);
  std::exception_ptr fault;
  try {
    read_header(image.bytes(), prefix, artifact);
  } catch (const TesseraException&) {
    fault = std::current_exception();
  }
  if (image.checksum(header, artifact) != prefix.checksum) {
    damaged(path, "its checksum does not match");
  }
  if (fault) std::rethrow_exception(fault);
  return artifact;
}

}  // namespace tessera::detail
