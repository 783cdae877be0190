/* The functions that generated host code calls to run kernels on a GPU. All use one stream. */
#include "runtime.h"

#include <stdlib.h>

#define ALIGNMENT ((int64_t)256)
#define SMALLEST_CHUNK ((int64_t)2 << 20)

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2 }; /* the same numbers in CUDA and HIP */

/* A range of a chunk of device memory. It lives on the host, which cannot access the chunk. */
typedef struct Span {
  struct Span* next;
  int64_t address, size;
  int used, starts_chunk;
} Span;

/* This mirrors the start of `Status` in codegen/gpu/headers/types.h. */
typedef struct {
  int32_t site, cause;
  int64_t value, size;
} Status;

_Thread_local Device* this_device;

/* Records the driver's error if `code` is one, and then returns -1. */
static int32_t check(int code) {
  if (!code) return 0;
  this_thread->failure->cause = FAILED_DRIVER;
  this_thread->failure->value = code;
  return -1;
}

int32_t tessera_device_launch(int64_t number, int64_t blocks, int64_t count, int64_t* values) {
  Device* device = this_device;
  const Kernel* kernel = &device->kernels[number];
  if (blocks <= 0) return 0;
  if (blocks > INT32_MAX || blocks * kernel->threads > device->max_threads) {
    return check(INVALID_VALUE);
  }
  int64_t site = this_thread->failure->site;
  void* parameters[count + 2];
  parameters[0] = &device->status, parameters[1] = &site;
  for (int64_t n = 0; n < count; n++) parameters[n + 2] = &values[n];
  return check(device->launch(kernel->function, (unsigned)blocks, 1, 1, kernel->threads, 1, 1,
                              kernel->shared_bytes, device->stream, parameters, NULL));
}

/* Merges each free span with the free ones after it. */
static void coalesce(Device* device) {
  for (Span* span = device->spans; span; span = span->next) {
    for (Span* next; !span->used && (next = span->next) && !next->used && !next->starts_chunk;) {
      span->size += next->size;
      span->next = next->next;
      free(next);
    }
  }
}

/* Chunks stay until the frame closes, so a call that is repeated gets the same addresses. */
static Span* grow(Device* device, int64_t needed) {
  Span* span = calloc(1, sizeof(Span));
  if (!span) return NULL;
  span->starts_chunk = 1;
  span->size = device->capacity > SMALLEST_CHUNK ? device->capacity : SMALLEST_CHUNK;
  int code = span->size > needed ? device->allocate(&span->address, span->size) : OUT_OF_MEMORY;
  if (code == OUT_OF_MEMORY) code = device->allocate(&span->address, span->size = needed);
  if (code) {
    if (code != OUT_OF_MEMORY) check(code);
    free(span);
    return NULL;
  }
  device->capacity += span->size;
  return span;
}

int64_t tessera_device_alloc(int64_t bytes) {
  Device* device = this_device;
  int is_possible = bytes >= 0 && bytes <= INT64_MAX - ALIGNMENT;
  int64_t size = is_possible && bytes ? (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT : ALIGNMENT;
  Span** link = &device->spans;
  while (*link && ((*link)->used || (*link)->size < size)) link = &(*link)->next;
  if (!is_possible || (!*link && !(*link = grow(device, size)))) {
    Failure* failure = this_thread->failure;
    if (failure->cause == FAILED_CHECK) {
      failure->cause = FAILED_ALLOCATION;
      failure->bytes = bytes;
    }
    return 0;
  }
  Span *span = *link, *rest = span->size > size ? malloc(sizeof(Span)) : NULL;
  if (rest) {
    *rest = (Span){span->next, span->address + size, span->size - size, 0, 0};
    span->next = rest, span->size = size;
  }
  span->used = 1;
  return span->address;
}

/* Queued kernels may still use the block. That is safe, since its next user queues behind them. */
void tessera_device_free(int64_t address) {
  for (Span* span = this_device->spans; span; span = span->next) {
    if (span->address == address) span->used = 0;
  }
  coalesce(this_device);
}

void tessera_device_copy(int64_t target, int64_t source, int64_t bytes) {
  if (bytes) check(this_device->copy(target, source, (size_t)bytes, this_device->stream));
}

/* Returns a host copy that is valid until the next read, or NULL if the call has failed. */
void* tessera_device_read(int64_t source, int64_t bytes) {
  Device* device = this_device;
  free(device->read_back);
  device->read_back = bytes < 0 ? NULL : malloc((size_t)bytes + 1);
  if (!device->read_back) return check(OUT_OF_MEMORY), NULL;
  if (bytes && check(device->download(device->read_back, source, (size_t)bytes, device->stream))) {
    return NULL;
  }
  return device_wait(device) ? NULL : device->read_back;
}

/* Waits for the stream. A kernel's failure replaces the host's own, which it may have caused. */
int32_t device_wait(Device* device) {
  static const Status clear;
  Status status;
  if (check(device->download(&status, device->status, sizeof status, device->stream))) return -1;
  if (check(device->synchronize(device->stream))) return -1;
  if (!status.site) return 0;
  Failure* failure = this_thread->failure;
  failure->site = status.site - 1;
  failure->cause = status.cause;
  failure->value = status.value;
  failure->bytes = status.size;
  device->upload(device->status, &clear, sizeof clear, device->stream);
  device->synchronize(device->stream);
  return -1;
}

void device_reset(Device* device) {
  for (Span* span = device->spans; span; span = span->next) span->used = 0;
  coalesce(device);
}

EXPORT void tessera_device_close(Device* device) {
  for (Span *span = device->spans, *next; span; span = next) {
    if (span->starts_chunk) device->release(span->address);
    next = span->next;
    free(span);
  }
  free(device->read_back);
}
