// Loads a model's code and calls it, as runtime/library.py and frame.py do.
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>
#include <sstream>

#include "tessera_internal.h"

namespace tessera::detail {
namespace {

enum Cause { kCheck, kAllocation, kAssertion, kBounds, kDeadline };  // as in native/runtime.h

// Every ForkSafeMutex, oldest first. It is never destroyed, since a static Model may outlive it.
struct Registry {
  std::mutex mutex;
  std::vector<std::mutex*> members;
};

Registry& registry() {
  static Registry* const instance = [] {
    auto lock_all = [] {
      registry().mutex.lock();
      for (std::mutex* member : registry().members) member->lock();
    };
    auto unlock_all = [] {
      for (std::mutex* member : registry().members) member->unlock();
      registry().mutex.unlock();
    };
    auto made = std::make_unique<Registry>();
    if (pthread_atfork(lock_all, unlock_all, unlock_all)) throw std::bad_alloc();
    return made.release();
  }();
  return *instance;
}

}  // namespace

ForkSafeMutex::ForkSafeMutex() {
  std::lock_guard<std::mutex> lock(registry().mutex);
  registry().members.push_back(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  std::lock_guard<std::mutex> lock(registry().mutex);
  auto& members = registry().members;
  members.erase(std::find(members.begin(), members.end(), this));
}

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
  // that no other model gets this path. If another library had it earlier, spell it differently.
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
    fail(shared::out_of_memory, artifact.path, {{"what", "the thread pool"}});
  }
}

Library::~Library() {
  for (Arguments* frame : idle_frames_) close_frame_(frame);
  close_pool_();
}

template <class Function>
void Library::find(Function& function, const char* name) const {
  function = reinterpret_cast<Function>(dlsym(handle_.get(), name));
  if (!function) unloadable(std::string("it has no function ") + name);
}

void Library::unloadable(const std::string& reason) const {
  fail(shared::unloadable, artifact_.path, {{"reason", reason}});
}

Library::Frame Library::borrow_frame() {
  std::lock_guard<std::mutex> lock(mutex_);
  if (!idle_frames_.empty()) {
    Frame frame(idle_frames_.back(), {this});
    idle_frames_.pop_back();
    return frame;
  }
  idle_frames_.reserve(frame_count_ + 1);  // so that returning a frame cannot fail
  Arguments* frame = open_frame_(artifact_.arena_bytes);
  if (!frame) {
    auto what = to_string(artifact_.arena_bytes) + " bytes for the model's intermediate values";
    fail(shared::out_of_memory, "model " + artifact_.name, {{"what", what}});
  }
  frame_count_++;
  frame->weights = artifact_.weights.data();
  if (timeout_) frame->timeout_ns = static_cast<int64_t>(std::clamp(timeout_ * 1e9, 1.0, 1e18));
  return Frame(frame, {this});
}

void Library::ReturnFrame::operator()(Arguments* frame) const {
  std::lock_guard<std::mutex> lock(library->mutex_);
  library->idle_frames_.push_back(frame);
}

void Library::check(int32_t status, const Arguments& frame) const {
  if (!status) return;
  const auto& failure = frame.failure;
  size_t number = static_cast<size_t>(failure.site);
  Site site = number < artifact_.sites.size() ? artifact_.sites[number]
                                              : Site{"main", "kernel main", "", "", ""};
  std::string value = to_string(failure.value), bytes = to_string(failure.bytes);
  if (failure.cause == kDeadline) {
    std::ostringstream seconds;
    seconds << timeout_;
    fail(shared::timed_out, site.where, {{"seconds", seconds.str()}});
  }
  if (failure.cause == kBounds) {
    fail(shared::out_of_bounds, site.where,
         {{"kernel", site.kernel}, {"index", value}, {"size", bytes}});
  }
  if (failure.cause == kAllocation) {
    fail(shared::out_of_memory, site.where, {{"what", bytes + " bytes for an intermediate value"}});
  }
  if (!site.code.empty()) {
    fail(site.code, fill(site.message, {{"value", value}}), site.where, site.hint);
  }
  std::string detail = failure.cause == kAssertion ? std::string(": ") + failure.message : "";
  fail(shared::kernel_failed, site.where, {{"kernel", site.kernel}, {"detail", detail}});
}

}  // namespace tessera::detail
