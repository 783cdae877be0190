// Implements, on the emulator, the part of CUDA's driver interface that the runtime uses.
//
// An emulated model thus runs the same runtime code as a real one. This file has the devices,
// memory and modules, and emulated_streams.cc has the rest.
//
// A device address is a host address with a high bit set, so the host cannot read it by mistake.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define API extern "C" __attribute__((visibility("default"))) int

namespace {

enum {
  OK,
  INVALID_VALUE,
  OUT_OF_MEMORY,
  INVALID_CONTEXT = 201,
  INVALID_HANDLE = 400,
  NOT_FOUND = 500,
  NOT_IN_CAPTURE = 900,
  CAPTURE_INVALIDATED,
  LEAVES_CAPTURE = 905,
  JOINS_CAPTURE,
  CAPTURED_EVENT,
  UNORDERED = 1000  // the emulator's own: a real driver lets such work race
};
const u64 ON_DEVICE = 1ull << 55;
const int MAX_STREAMS = 32;

// A vector clock. It holds, for each stream, the time of one piece of work on it.
struct Clock {
  u64 times[MAX_STREAMS];

  void join(const Clock& other) {
    for (int n = 0; n < MAX_STREAMS; n++) times[n] = most(times[n], other.times[n]);
  }
};

struct Allocation {
  Allocation* next;
  char* start;
  size_t size;
  Clock used, written;  // by each stream, last
};

// The launch or copy that is running.
struct {
  int stream;
  const Clock* after;
  bool conflicts;
} work;

struct Function {
  Function* next;
  const Entry* kernel;
  int shared_allowed;
};

pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
struct Lock {
  Lock() { pthread_mutex_lock(&mutex); }
  ~Lock() { pthread_mutex_unlock(&mutex); }
};

Allocation* allocations;
Function* functions;
thread_local int contexts;  // the depth of the thread's context stack

int unsafe_call();

// Notes that the running work uses a range of device memory, given by its host address. Returns
// that address, or null if the range is not allocated.
char* use(u64 start, size_t bytes, bool writes) {
  for (Allocation* block = allocations; block; block = block->next) {
    size_t offset = start - u64(block->start);
    if (offset > block->size || bytes > block->size - offset) continue;
    u64 time = work.after->times[work.stream];
    if ((writes ? block->written : block->used).times[work.stream] != time) {
      const Clock& earlier = writes ? block->used : block->written;
      for (int n = 0; n < MAX_STREAMS; n++) work.conflicts |= earlier.times[n] > work.after->times[n];
      block->used.times[work.stream] = time;
      if (writes) block->written.times[work.stream] = time;
    }
    return (char*)start;
  }
  return nullptr;
}

int transfer(u64 target, bool to_device, u64 source, bool from_device, size_t bytes) {
  void* to = to_device ? use(target ^ ON_DEVICE, bytes, true) : (void*)target;
  void* from = from_device ? use(source ^ ON_DEVICE, bytes, false) : (void*)source;
  if (!to || !from) return INVALID_VALUE;
  memcpy(to, from, bytes);
  return work.conflicts ? UNORDERED : OK;
}

size_t host_memory(int kind) { return size_t(sysconf(kind)) * sysconf(_SC_PAGESIZE); }

// A fork waits for the running launch, so that the child does not inherit a locked mutex.
__attribute__((constructor)) void handle_forks() {
  auto unlock = [] { pthread_mutex_unlock(&mutex); };
  pthread_atfork([] { pthread_mutex_lock(&mutex); }, unlock, unlock);
}

__attribute__((destructor)) void release_functions() {
  while (Function* function = functions) functions = function->next, free(function);
}

}  // namespace

void* resolve(void* address, i64 bytes) { return use(u64(address) ^ ON_DEVICE, bytes, false); }
void note_write(const void* address, int bytes) { use(u64(address), bytes, true); }

API cuInit(unsigned) { return OK; }
API cuGetErrorString(int code, const char** text) {
  *text = code == OUT_OF_MEMORY    ? "out of memory"
          : code == UNORDERED      ? "two streams use the same memory with no event between them"
          : code >= NOT_IN_CAPTURE ? "a stream capture does not permit this"
                                   : "the emulator refused a request";
  return OK;
}
API cuDeviceGet(int* device, int ordinal) { return (*device = ordinal) ? 101 : OK; }
API cuDevicePrimaryCtxRetain(void** context, int) { return *context = &mutex, OK; }
API cuCtxPushCurrent_v2(void*) { return contexts++, OK; }
API cuCtxPopCurrent_v2(void**) { return contexts ? (contexts--, OK) : INVALID_CONTEXT; }

// The kernels are linked into the same library as this driver.
API cuModuleLoadData(void** module, const void*) {
  Dl_info own;
  if (!dladdr((void*)cuInit, &own)) return NOT_FOUND;
  *module = dlopen(own.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  return *module ? OK : NOT_FOUND;
}
API cuModuleUnload(void* module) { return dlclose(module) ? INVALID_VALUE : OK; }

API cuModuleGetFunction(Function** function, void* module, const char* name) {
  char symbol[1024];
  snprintf(symbol, sizeof symbol, "%s_entry", name);
  const Entry* kernel = (const Entry*)dlsym(module, symbol);
  if (!kernel) return NOT_FOUND;
  if (kernel->threads > MAX_THREADS || kernel->shared_limit > SHARED_BYTES) return INVALID_VALUE;
  if (!(*function = (Function*)malloc(sizeof(Function)))) return OUT_OF_MEMORY;
  Lock lock;
  **function = {functions, kernel, 48 << 10};
  functions = *function;
  return OK;
}

API cuFuncSetAttribute(Function* function, int attribute, int value) {
  if (attribute != 8 || value > function->kernel->shared_limit) return INVALID_VALUE;
  return function->shared_allowed = value, OK;
}

API cuMemGetInfo_v2(size_t* available, size_t* total) {
  return *available = host_memory(_SC_AVPHYS_PAGES), *total = host_memory(_SC_PHYS_PAGES), OK;
}

API cuMemAlloc_v2(u64* address, size_t bytes) {
  if (!contexts) return INVALID_CONTEXT;
  if (!bytes) return INVALID_VALUE;
  Lock lock;
  if (int status = unsafe_call()) return status;
  void* start;
  if (bytes > host_memory(_SC_PHYS_PAGES) / 2) return OUT_OF_MEMORY;
  if (posix_memalign(&start, 256, bytes)) return OUT_OF_MEMORY;
  Allocation* block = (Allocation*)malloc(sizeof(Allocation));
  if (!block) return free(start), OUT_OF_MEMORY;
  memset(start, 0xff, bytes);  // so that reading unwritten memory gives NaN
  *block = {allocations, (char*)start, bytes};
  allocations = block;
  return *address = u64(start) ^ ON_DEVICE, OK;
}

API cuMemFree_v2(u64 address) {
  Lock lock;
  if (int status = unsafe_call()) return status;
  for (Allocation** link = &allocations; *link; link = &(*link)->next) {
    Allocation* block = *link;
    if (u64(block->start) != (address ^ ON_DEVICE)) continue;
    *link = block->next;
    return free(block->start), free(block), OK;
  }
  return INVALID_VALUE;
}
