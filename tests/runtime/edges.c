/* Checks the native runtime's heap, device allocator and collectives at the edges of their ranges.
 * Link it with --wrap=mmap and --wrap=munmap. */
#include "runtime.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
  if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)

int64_t tessera_bound(int64_t first, int64_t last, int64_t size);
void tessera_copy(void* target, const void* source, int64_t bytes);
int64_t tessera_device_alloc(int64_t bytes);
void tessera_device_free(int64_t address);
void tessera_device_close(Device* device);
void tessera_set_collective(int32_t (*hook)(const char*, int64_t*, int64_t));
int32_t tessera_collective(const char* text, int64_t* numbers, int64_t count, int64_t emulated);
int32_t tessera_pool_open(int32_t threads);
void tessera_pool_close(void);
void* __real_mmap(void*, size_t, int, int, int, long);
int __real_munmap(void*, size_t);

static Failure failure;
static int64_t mapped_bytes;
static int failing_downloads; /* those of this size fail */

void* __wrap_mmap(void* address, size_t bytes, int protection, int flags, int file, long offset) {
  mapped_bytes += bytes;
  return __real_mmap(address, bytes, protection, flags, file, offset);
}

int __wrap_munmap(void* address, size_t bytes) {
  mapped_bytes -= bytes;
  return __real_munmap(address, bytes);
}

/* A driver whose device memory is the host's, so that AddressSanitizer sees each access. */
static int allocate(int64_t* address, size_t bytes) {
  return bytes > 1 << 30 || !(*address = (int64_t)malloc(bytes)) ? 2 : 0;
}
static int release(int64_t address) { return free((void*)address), 0; }
static int synchronize(void*) { return 0; }
static int upload(int64_t to, const void* from, size_t bytes, void*) {
  return memcpy((void*)to, from, bytes), 0;
}
static int download(void* to, int64_t from, size_t bytes, void*) {
  return (int)bytes == failing_downloads ? 700 : (memcpy(to, (void*)from, bytes), 0);
}

static void heap_unmaps_exactly_what_it_mapped(void) {
  for (int64_t around = 256 << 10; around <= 4 << 20; around *= 2) {
    for (int64_t bytes = around - 8192; bytes < around + 8192; bytes += 512) {
      Heap heap = {0};
      char* data = heap_alloc(&heap, bytes);
      data[0] = data[bytes - 1] = 1;
      heap_release(&heap);
      CHECK(mapped_bytes == 0);
    }
  }
  CHECK(!heap_alloc(&(Heap){0}, INT64_MAX) && !map_pages(SIZE_MAX));
}

static void device_blocks_never_overlap(void) {
  int64_t blocks[7] = {0}, sizes[7] = {0};
  for (unsigned turn = 0, seed = 1; turn < 3000; turn++) {
    int k = rand_r(&seed) % 7;
    if (sizes[k]) CHECK(((char*)blocks[k])[0] == k && ((char*)blocks[k])[sizes[k] - 1] == k);
    tessera_device_free(blocks[k]);
    CHECK((blocks[k] = tessera_device_alloc(sizes[k] = rand_r(&seed) % 8 * 200001)));
    if (sizes[k]) ((char*)blocks[k])[0] = ((char*)blocks[k])[sizes[k] - 1] = k;
  }
  device_reset(this_device);
  const int64_t impossible[] = {-1, INT64_MIN, INT64_MAX, INT64_MAX - 200, (int64_t)1 << 40};
  for (int n = 0; n < 5; n++) {
    failure.cause = FAILED_CHECK;
    CHECK(!tessera_device_alloc(impossible[n]) && failure.cause == FAILED_ALLOCATION);
  }
  CHECK(!tessera_device_read(0, -1));
}

static int32_t add_one(const char*, int64_t* numbers, int64_t) {
  return *(int32_t*)numbers[1] = *(int32_t*)numbers[0] + 1, 0;
}

static void collectives_keep_the_first_failure(void) {
  int32_t source = 41, target = 0;
#define COLLECTIVE() \
  tessera_collective("", (int64_t[]){(int64_t)&source, (int64_t)&target, 4, 4}, 4, 1)
  failure.cause = FAILED_CHECK;
  CHECK(COLLECTIVE() && strstr(failure.message, "torch.distributed"));
  tessera_set_collective(add_one);
  failure.cause = FAILED_CHECK;
  CHECK(!COLLECTIVE() && target == 42);
  failing_downloads = 4;
  CHECK(COLLECTIVE() && failure.cause == FAILED_DRIVER && failure.value == 700);
}

/* Each of the two tasks waits for the other, so that a worker must run one. */
static int note_blocked_signals(int, TaskGroup*, void* counts) {
  atomic_int* count = counts;
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, NULL, &blocked);
  count[1] += sigismember(&blocked, SIGINT);
  count[2] += sigismember(&blocked, SIGSEGV);
  for (count[0]++; count[0] < 2;) {}
  return 0;
}

static void workers_leave_signals_to_the_program_but_handle_faults(void) {
  atomic_int counts[3] = {0};
  CHECK(tessera_pool_open(0) && !tessera_pool_open(2));
  CHECK(!pool_launch(note_blocked_signals, counts, 2) && counts[1] == 1 && counts[2] == 0);
  tessera_pool_close();
}

int main(void) {
  static int64_t status[8];
  Thread thread = {.failure = &failure};
  Device device = {.allocate = allocate, .release = release, .upload = upload,
                   .download = download, .synchronize = synchronize, .status = (int64_t)status};
  this_thread = &thread, this_device = &device;
  heap_unmaps_exactly_what_it_mapped();
  device_blocks_never_overlap();
  collectives_keep_the_first_failure();
  workers_leave_signals_to_the_program_but_handle_faults();
  tessera_bound(INT64_MAX, -2, 4);
  tessera_copy(NULL, NULL, 0);
  tessera_device_close(&device);
  return 0;
}
