// Brings a .tessera file into memory and verifies it, as runtime/container.py does.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <zlib.h>

#include <cerrno>
#include <cstring>
#include <exception>

#include "tessera_internal.h"

namespace tessera::detail {
namespace {

constexpr std::string_view kMagic = "\x89TESSERA";
constexpr size_t kChunk = 8 << 20;

struct Prefix {
  char magic[8];
  uint32_t version, checksum;
  uint64_t header_offset, size;
};
static_assert(sizeof(Prefix) == shared::prefix_bytes);

// The file in memory: either a mapping of the file, or a private copy that `fetch` fills in parts.
class Image {
 public:
  Image(const std::string& path, bool map_file, std::shared_ptr<void>& mapping)
      : path_(path),
        is_mapped_(map_file),
        file_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {  // a pipe would block
    struct stat status = {};
    if (file_.number < 0 || fstat(file_.number, &status)) unreadable(std::strerror(errno));
    if (!S_ISREG(status.st_mode)) unreadable("it is not a regular file");
    size_ = static_cast<size_t>(status.st_size);
    if (!size_) damaged(path, "it is empty");
    void* start = map_file ? mmap(nullptr, size_, PROT_READ, MAP_SHARED, file_.number, 0)
                           : mmap(nullptr, size_, PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED && errno == ENOMEM) {
      fail("E_OOM", "cannot allocate " + to_string(size_) + " bytes for " + path, path,
           "free some memory, or load it with the option mmap");
    }
    if (start == MAP_FAILED) unreadable(std::strerror(errno));
    mapping.reset(start, [size = size_](void* pages) { munmap(pages, size); });
    start_ = static_cast<char*>(start);
    if (!map_file && size_ >= kChunk) madvise(start, size_, MADV_HUGEPAGE);
  }

  std::string_view bytes() const { return {start_, size_}; }

  // Copies a range of the file. No byte is fetched twice, so the checksum covers exactly the bytes
  // that are used, even if the file changes meanwhile.
  void fetch(size_t first, size_t end) {
    while (!is_mapped_ && first < end) {
      ssize_t count = pread(file_.number, start_ + first, end - first, static_cast<off_t>(first));
      if (count < 0 && errno != EINTR) unreadable(std::strerror(errno));
      if (!count) damaged(path_, "it was truncated while it was read");
      if (count > 0) first += static_cast<size_t>(count);
    }
  }

  // Fetches the sections, which end at `header`, and returns the CRC-32. Pages are released if they
  // are mapped or `artifact` does not use them, so that unused weights never stay resident.
  uint32_t checksum(size_t header, const Artifact& artifact) {
    std::vector<std::string_view> used = {artifact.library, artifact.weights};
    for (const InitialState& state : artifact.state) used.push_back(state.bytes);
    uLong sum = 0;
    for (size_t start = 0; start < size_; start += kChunk) {
      size_t first = std::max(start, sizeof(Prefix)), end = std::min(start + kChunk, size_);
      fetch(first, std::min(end, header));
      sum = crc32_z(sum, reinterpret_cast<const Bytef*>(start_ + first), end - first);
      auto overlaps = [&](std::string_view part) {
        return !part.empty() && part.data() < start_ + end &&
               part.data() + part.size() > start_ + start;
      };
      if (is_mapped_ || std::none_of(used.begin(), used.end(), overlaps)) {
        madvise(start_ + start, end - start, MADV_DONTNEED);
      }
    }
    return static_cast<uint32_t>(sum);
  }

  // Refuses a file that is not an artifact, and names the commonest types in base/filetypes.py.
  [[noreturn]] void refuse_foreign() {
    fetch(std::min(size_, sizeof(Prefix)), std::min<size_t>(size_, 512));
    std::string_view start = bytes().substr(0, 512);
    std::string_view text = start.substr(std::min(start.size(), start.find_first_not_of(" \r\n")));
    auto has = [](std::string_view bytes, size_t at, std::string_view word) {
      return bytes.substr(std::min(at, bytes.size()), word.size()) == word;
    };
    std::string kind, hint = "if it is an ONNX or PyTorch model, compile it with `tessera compile`";
    if (has(text, 0, "version https://git-lfs")) {
      kind = "a Git LFS pointer";
      hint = "run `git lfs install && git lfs pull` in its repository to fetch the real file";
    } else if (has(text, 0, "<!DOCTYPE") || has(text, 0, "<!doctype") || has(text, 0, "<html")) {
      kind = "an HTML page, as a failed download leaves";
      hint = "download the file again, from its raw address and with any login that it needs";
    } else if (has(start, 4, {"\0\0\0\0{", 5})) {
      kind = "a safetensors file, which has weights but no graph";
    } else if (has(start, 2, {"\0\0ORTM", 6})) {
      kind = "an ONNX Runtime .ort file";
    } else if (has(start, 0, "GGUF")) {
      kind = "a GGUF file, which has weights but no graph";
    } else if (has(start, 0, "PK\3\4")) {
      kind = "a zip archive, such as torch.save writes";
    }
    fail("E_ARTIFACT_INVALID",
         path_ + " is not a Tessera artifact" + (kind.empty() ? "" : ": it is " + kind), path_,
         hint);
  }

 private:
  [[noreturn]] void unreadable(const std::string& reason) const {
    fail(shared::unreadable, path_, {{"path", path_}, {"reason", reason}});
  }

  const std::string& path_;
  const bool is_mapped_;
  FileDescriptor file_;
  char* start_;
  size_t size_;
};

Prefix read_prefix(Image& image, const std::string& path) {
  std::string_view file = image.bytes();
  Prefix prefix;
  image.fetch(0, std::min(file.size(), sizeof prefix));
  if (file.substr(0, kMagic.size()) != kMagic.substr(0, file.size())) image.refuse_foreign();
  std::string size = to_string(file.size()) + " bytes";
  if (file.size() < sizeof prefix) damaged(path, "it is truncated to " + size);
  std::memcpy(&prefix, file.data(), sizeof prefix);
  if (prefix.version < 1 || prefix.version > shared::newest_format) {
    std::string version = to_string(prefix.version), newest = to_string(shared::newest_format);
    fail(shared::unknown_version, path, {{"path", path}, {"version", version}, {"newest", newest}});
  }
  if (file.size() != prefix.size) {
    std::string fault = file.size() < prefix.size ? "truncated" : "too long";
    damaged(path, "it is " + fault + ", with " + size + " in place of " + to_string(prefix.size));
  }
  return prefix;
}

}  // namespace

Artifact read_artifact(const std::string& path, bool map_file) {
  Artifact artifact;
  artifact.path = path;
  Image image(path, map_file, artifact.mapping);
  Prefix prefix = read_prefix(image, path);
  // The header says which sections to keep in memory, so it is read before the checksum is known.
  // If both are wrong, the checksum is the error to report.
  size_t header = std::clamp<uint64_t>(prefix.header_offset, sizeof prefix, prefix.size);
  image.fetch(header, prefix.size);
  std::exception_ptr header_error;
  try {
    read_header(image.bytes(), prefix.header_offset, prefix.version, artifact);
  } catch (const TesseraException&) {
    header_error = std::current_exception();
  }
  if (image.checksum(header, artifact) != prefix.checksum) {
    damaged(path, "its checksum does not match");
  }
  if (header_error) std::rethrow_exception(header_error);
  return artifact;
}

}  // namespace tessera::detail
