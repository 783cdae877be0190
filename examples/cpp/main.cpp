// Runs an artifact on tensors that are kept as raw bytes, as NumPy's tofile writes them.
//
//   run_model model.tessera int64:1x128:ids.bin float32::scale.bin
//
// It writes output0.bin and so on to the current folder.
#include <tessera.h>

#include <fstream>
#include <iostream>
#include <list>
#include <sstream>

namespace {

// Adds the input that DTYPE:SHAPE:FILE names. Its bytes are kept in `contents`.
bool read_input(const std::string& argument, std::string& contents,
                std::vector<tessera::View>& inputs) {
  std::istringstream parts(argument);
  std::string dtype, path;
  tessera::Shape shape;
  std::getline(parts, dtype, ':');
  for (int64_t size; parts.peek() != ':' && parts >> size;) {
    shape.push_back(size);
    if (parts.peek() == 'x') parts.ignore();
  }
  std::ifstream file;
  if (std::getline(parts.ignore(), path)) file.open(path, std::ios::binary);
  if (!file.is_open()) return false;
  std::ostringstream bytes;
  bytes << file.rdbuf();
  contents = bytes.str();
  inputs.emplace_back(dtype, shape, contents.data(), contents.size());
  return true;
}

bool write_output(const tessera::Tensor& tensor, const std::string& path) {
  std::cout << tensor.name << ' ' << tensor.dtype << ':';
  for (size_t axis = 0; axis < tensor.shape.size(); axis++) {
    std::cout << (axis ? "x" : "") << tensor.shape[axis];
  }
  std::cout << ':' << path << '\n';
  std::ofstream file(path, std::ios::binary);
  file.write(static_cast<const char*>(tensor.memory.get()), std::streamsize(tensor.bytes));
  return file.flush().good();
}

int report(const tessera::Status& status) {
  std::cerr << status.code() << ": " << status.message() << "\n  where: " << status.where()
            << "\n  hints: " << status.hint() << '\n';
  return 1;
}

}  // namespace

int main(int argc, char** argv) {
  std::list<std::string> contents;
  std::vector<tessera::View> inputs;
  bool understood = argc > 1;
  for (int index = 2; understood && index < argc; index++) {
    understood = read_input(argv[index], contents.emplace_back(), inputs);
    if (!understood) std::cerr << "cannot read " << argv[index] << '\n';
  }
  if (!understood) {
    std::cerr << "usage: run_model MODEL.tessera [DTYPE:SHAPE:FILE]...\n";
    return 2;
  }

  tessera::Model model;
  std::vector<tessera::Tensor> outputs;
#ifdef TESSERA_EXCEPTIONS
  try {
    model.load(argv[1]);
    model.run(inputs, outputs);
  } catch (const tessera::TesseraException& error) {
    std::cerr << "caught ";
    return report(error);
  }
#else
  tessera::Status status = model.load(argv[1]);
  if (status.ok()) status = model.run(inputs, outputs);
  if (!status.ok()) return report(status);
#endif

  std::cout << model.target() << '\n';
  for (size_t index = 0; index < outputs.size(); index++) {
    std::string path = "output" + std::to_string(index) + ".bin";
    if (!write_output(outputs[index], path)) {
      std::cerr << "cannot write " << path << '\n';
      return 1;
    }
  }
}
