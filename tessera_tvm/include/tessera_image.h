// Brings a .tessera file into memory, as runtime/snapshots.py does.
#ifndef TESSERA_IMAGE_H
#define TESSERA_IMAGE_H

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "tessera_internal.h"

namespace tessera::detail {

constexpr size_t kChunk = 8 << 20;

struct Prefix {
  char magic[8];
  uint32_t version, checksum;
  uint64_t header, size;
};

[[noreturn]] inline void damaged(const std::string& path, const std::string& how) {
  fail("E_ARTIFACT_INVALID", path + " is damaged: " + how, path,
       "copy it again, or compile it again");
}

[[noreturn]] inline void unreadable(const std::string& path, const std::string& why) {
  fail("E_ARTIFACT_IO", "cannot read " + path + ": " + why, path,
       "give the path of a file that model.save or `tessera compile` wrote");
}

// The file in memory: its own pages if shared, or else a copy that is filled part by part.
class Image {
 public:
  Image(const std::string& path, bool shared, std::shared_ptr<void>& mapping)
      : path_(path),
        shared_(shared),
        file_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {  // a pipe would block
    struct stat status = {};
    if (file_.number < 0 || fstat(file_.number, &status)) unreadable(path, std::strerror(errno));
    if (!S_ISREG(status.st_mode)) unreadable(path, "it is not a regular file");
    size_ = static_cast<size_t>(status.st_size);
    if (!size_) damaged(path, "it is empty");
    void* start = shared ? mmap(nullptr, size_, PROT_READ, MAP_SHARED, file_.number, 0)
                         : mmap(nullptr, size_, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED && errno == ENOMEM) {
      fail("E_OOM", "cannot allocate " + std::to_string(size_) + " bytes for " + path, path,
           "free some memory, or load it with the option mmap");
    }
    if (start == MAP_FAILED) unreadable(path, std::strerror(errno));
    mapping.reset(start, [size = size_](void* pages) { munmap(pages, size); });
    start_ = static_cast<char*>(start);
    if (!shared && size_ >= kChunk) madvise(start, size_, MADV_HUGEPAGE);
  }

  std::string_view bytes() const { return {start_, size_}; }

  // No byte is fetched twice, so the checksum covers what is used, even if the file changes.
  void fetch(size_t first, size_t end) {
    while (!shared_ && first < end) {
      ssize_t count = pread(file_.number, start_ + first, end - first, static_cast<off_t>(first));
      if (count < 0 && errno != EINTR) unreadable(path_, std::strerror(errno));
      if (!count) damaged(path_, "it was truncated while it was read");
      if (count > 0) first += static_cast<size_t>(count);
    }
  }

  // Fetches the sections, which end at `header`. It lets go of the pages that `artifact` does not
  // use, and of all shared ones, so that the unused rows of an embedding are never resident.
  uint32_t checksum(size_t header, const Artifact& artifact) {
    std::vector<std::string_view> used = {artifact.library, artifact.weights};
    for (const FirstState& first : artifact.state) used.push_back(first.bytes);
    uLong sum = 0;
    for (size_t start = 0; start < size_; start += kChunk) {
      size_t first = std::max(start, sizeof(Prefix)), end = std::min(start + kChunk, size_);
      fetch(first, std::min(end, header));
      sum = crc32_z(sum, reinterpret_cast<const Bytef*>(start_ + first), end - first);
      auto overlaps = [&](std::string_view part) {
        return !part.empty() && part.data() < start_ + end &&
               part.data() + part.size() > start_ + start;
      };
      if (shared_ || std::none_of(used.begin(), used.end(), overlaps)) {
        madvise(start_ + start, end - start, MADV_DONTNEED);
      }
    }
    return static_cast<uint32_t>(sum);
  }

  // Says what the file is instead, if it is one of the commonest in base/filetypes.py.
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
  const std::string& path_;
  const bool shared_;
  Descriptor file_;
  char* start_;
  size_t size_;
};

}  // namespace tessera::detail

#endif
