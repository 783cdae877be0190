// Loads a model's code and calls it, as runtime/library.py and frame.py do.
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <sstream>

#include "tessera_internal.h"

namespace tessera::detail {
namespace {

using std::to_string;

enum Cause { kCheck, kAllocation, kAssertion, kBounds, kDeadline };  // as in native/runtime.h

}  // namespace

Library::Library(const Artifact& artifact, const Options& options)
    : artifact_(artifact),
      timeout_(options.timeout),
      image_(memfd_create("tessera-model", MFD_CLOEXEC)) {
  if (image_.number < 0) unloadable(std::strerror(errno));
  for (std::string_view rest = artifact.library; !rest.empty();) {
    ssize_t written = write(image_.number, rest.data(), rest.size());
    if (written < 0 && errno != EINTR) unloadable(std::strerror(errno));
    if (written > 0) rest.remove_prefix(static_cast<size_t>(written));
  }
  // Given a path that it has seen, dlopen returns the old library. The descriptor stays open, so
  // that no other model gets this path, but some other library may have had it.
  std::string path = "/proc/self/fd/" + to_string(image_.number);
  while (void* earlier = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
    dlclose(earlier);
    path.insert(0, "/.");
  }
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) unloadable(dlerror());
  handle_.reset(handle, dlclose);

  int32_t (*open_pool)(int32_t);
  find(open_pool, "tessera_pool_open");
  find(close_pool_, "tessera_pool_close");
  find(open_frame_, "tessera_frame_open");
  find(close_frame_, "tessera_frame_close");
  find(measure_, "tessera_frame_measure");
  find(run_, "tessera_frame_run");
  if (open_pool(options.threads)) {
    close_pool_();
    out_of_memory("the thread pool", artifact.path);
  }
}

Library::~Library() {
  for (Arguments* frame : idle_) close_frame_(frame);
  close_pool_();
}

template <class Function>
void Library::find(Function& function, const char* name) const {
  function = reinterpret_cast<Function>(dlsym(handle_.get(), name));
  if (!function) unloadable(std::string("it has no function ") + name);
}

void Library::unloadable(const std::string& why) const {
  fail("E_ARTIFACT_INVALID", "cannot load the model's code: " + why, artifact_.path,
       "if it was compiled on a system with a newer C library, compile it here");
}

Library::Frame Library::borrow_frame() {
  std::lock_guard<std::mutex> lock(mutex_);
  if (!idle_.empty()) {
    Frame frame(idle_.back(), {this});
    idle_.pop_back();
    return frame;
  }
  idle_.reserve(frames_ + 1);  // so that giving a frame back cannot fail
  Arguments* frame = open_frame_(artifact_.arena_bytes);
  if (!frame) {
    out_of_memory(to_string(artifact_.arena_bytes) + " bytes for the model's intermediate values",
                  "model " + artifact_.name);
  }
  frames_++;
  frame->weights = artifact_.weights.data();
  if (timeout_) frame->timeout_ns = static_cast<int64_t>(std::clamp(timeout_ * 1e9, 1.0, 1e18));
  return Frame(frame, {this});
}

void Library::GiveBack::operator()(Arguments* frame) const {
  std::lock_guard<std::mutex> lock(library->mutex_);
  library->idle_.push_back(frame);
}

void Library::check(int32_t status, const Arguments& frame) const {
  if (!status) return;
  const auto& failure = frame.failure;
  size_t number = static_cast<size_t>(failure.site);
  Site site = number < artifact_.sites.size() ? artifact_.sites[number]
                                              : Site{"main", "kernel main", "", "", ""};
  std::string value = to_string(failure.value), bytes = to_string(failure.bytes);
  if (failure.cause == kDeadline) {
    std::ostringstream message;
    message << "the call ran past its timeout of " << timeout_ << " s";
    fail("E_TIMEOUT", message.str(), site.where,
         "look for a loop that never ends, or raise the timeout");
  }
  if (failure.cause == kBounds) {
    fail("E_ILLEGAL_ADDRESS",
         "kernel " + site.kernel + " reached element " + value + " of " + bytes, site.where,
         "unless the kernel is your own, the fault is Tessera's: run tessera.bisect");
  }
  if (failure.cause == kAllocation) {
    out_of_memory(bytes + " bytes for an intermediate value", site.where);
  }
  if (!site.code.empty()) {
    constexpr std::string_view mark = "{value}";
    for (size_t at; (at = site.message.find(mark)) != std::string::npos;) {
      site.message.replace(at, mark.size(), value);
    }
    fail(site.code, site.message, site.where, site.hint);
  }
  std::string message = "kernel " + site.kernel + " failed";
  if (failure.cause == kAssertion) message += std::string(": ") + failure.message;
  fail("E_UNKNOWN", message, site.where, "check the kernel's own assertions");
}

}  // namespace tessera::detail
