// Runs GPU kernels on the CPU: one block at a time, with a fiber for each thread.
//
// Shadow memory records which thread last read and wrote each word of shared memory, and when. A
// missing barrier therefore fails in every run, whatever order the threads happen to take.
#include <setjmp.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

static void check(const void* address, int bytes, bool writes);
static void observe(const void* site, const void* address, int bytes, bool writes);

namespace {

const int MAX_THREADS = 1024, MAX_COPIES = 512, STACK_BYTES = 256 << 10;
const size_t ALL_STACK_BYTES = size_t(MAX_THREADS) * STACK_BYTES;
const int SHARED_BYTES = 256 << 10, GRAIN = 2;  // one Shadow covers GRAIN bytes

enum State { READY, AT_WARP, AT_BLOCK, DONE };

struct Copy {
  void* target;
  const void* source;
  int bytes, group;
};

struct Thread {
  jmp_buf resume;
  State state;
  // The warp-wide instruction at which the thread waits, with its operands and its result.
  void (*instruction)(Thread* lanes, int count);
  const void *first, *second;
  void* result;
  Copy copies[MAX_COPIES];  // in flight
  int copy_count, groups;
};

// The clock `now` advances at each barrier. An access is ordered once a barrier that covers both
// threads has a later time.
struct Shadow {
  u64 written, read;
  short writer, reader;
};
const short SOME_LANES = 1 << 12, SOME_WARPS = 1 << 13;  // flags in `reader`: others read too
const u64 IN_FLIGHT = ~0ull;

Thread threads[MAX_THREADS];
int fiber_count, self, block, warp, shared_size;
jmp_buf scheduler;
const Entry* entry;
const i64* arguments;
alignas(128) char shared[SHARED_BYTES];
Shadow shadows[SHARED_BYTES / GRAIN];
u64 now, block_began, block_barrier, warp_barriers[MAX_THREADS / 32];
char* stacks;

void fail(int cause, i64 value, i64 size = 0) {
  report((Status*)resolve((void*)arguments[0], 0), int(arguments[1]), cause, value, size);
}

void wait(State state) {
  threads[self].state = state;
  if (!_setjmp(threads[self].resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  for (wait(DONE);; wait(DONE)) entry->run(arguments);
}

__attribute__((noinline)) void resume(int thread) {
  self = thread;
  if (!_setjmp(scheduler)) _longjmp(threads[thread].resume, 1);
}

// ucontext is used only to get onto a new stack, since each of its switches costs a system call.
__attribute__((noinline)) void start_fiber(int thread) {
  ucontext_t context = {};
  getcontext(&context);
  context.uc_stack = {stacks + size_t(thread) * STACK_BYTES, 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  self = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

bool is_ordered(u64 time, int other) {
  if (time < block_barrier || other == self) return true;
  bool same_warp = !(other & SOME_WARPS) && (other & ~SOME_LANES) / warp == self / warp;
  return same_warp && time < warp_barriers[self / warp];
}

void note_read(Shadow& shadow) {
  int reader = self;
  if (!is_ordered(shadow.read, shadow.reader)) {
    bool same_warp = (shadow.reader & ~SOME_LANES) / warp == self / warp;
    reader |= same_warp ? SOME_LANES : SOME_WARPS;
  }
  shadow.read = now, shadow.reader = reader;
}

// Runs a warp until it ends or reaches a block-wide barrier. Returns whether it did the latter.
bool run_warp(int first, int count) {
  Thread* lanes = threads + first;
  for (;;) {
    int waiting[4] = {};
    for (int lane = 0; lane < count; lane++) {
      if (lanes[lane].state == READY) resume(first + lane);
      waiting[lanes[lane].state]++;
    }
    if (!waiting[AT_WARP]) return waiting[AT_BLOCK];
    bool converged = waiting[AT_WARP] == count;
    for (int n = 0; n < count; n++) converged &= lanes[n].instruction == lanes->instruction;
    if (!converged) {
      fail(FAILED_BARRIER, first / warp);
    } else if (lanes->instruction) {
      lanes->instruction(lanes, count);
    } else {
      warp_barriers[first / warp] = ++now;
    }
    for (int lane = 0; lane < count; lane++) {
      if (lanes[lane].state == AT_WARP) lanes[lane].state = READY;
    }
  }
}

void run_block(int count) {
  block_began = block_barrier = ++now;
  for (int t = 0; t < count; t++) {
    threads[t].state = READY;
    threads[t].copy_count = threads[t].groups = 0;
  }
  for (;;) {
    bool waits = false;
    for (int first = 0; first < count; first += warp) {
      waits |= run_warp(first, least(warp, count - first));
    }
    if (!waits) return;
    block_barrier = ++now;
    for (int t = 0; t < count; t++) {
      if (threads[t].state == DONE) fail(FAILED_BARRIER, t / warp);
      else threads[t].state = READY;
    }
  }
}

// Waits for the whole warp, which then executes `instruction` once. Null is a plain warp barrier.
void warp_wide(void (*instruction)(Thread*, int), void* result, const void* a, const void* b) {
  Thread& own = threads[self];
  own.instruction = instruction, own.result = result, own.first = a, own.second = b;
  wait(AT_WARP);
}

template <bool Transposed>
void ldmatrix(Thread* lanes, int) {
  for (int lane = 0; lane < 32; lane++) {
    for (int matrix = 0; matrix < 4; matrix++) {
      u16* pair = (u16*)lanes[lane].result + 2 * matrix;
      for (int n = 0; n < 2; n++) {
        int row = lane / 4, column = lane % 4 * 2 + n;
        const u16* stored = (const u16*)lanes[8 * matrix + (Transposed ? column : row)].first;
        pair[n] = stored[Transposed ? row : column];
      }
    }
  }
}

template <bool Transposed>
void read_matrices(const void* site, u32* words, const void* row) {
  observe(site, row, 16, false);
  // Other lanes receive this row, so it must have been ready for the whole warp.
  int own = self;
  self = own ^ 1, check(row, 16, false);
  self = own, check(row, 16, false);
  warp_wide(ldmatrix<Transposed>, words, row, nullptr);
}

struct tf32 {
  u32 bits;
  operator float() const { return bits_as<float>(bits & ~0x1fffu); }
};

template <int N, int K>
float dot(const float (&a)[16][K], const float (&b)[N][K], int row, int column, float sum) {
  for (int k = 0; k < K; k++) sum += a[row][k] * b[column][k];
  return sum;
}

// NVIDIA's m16n8 MMA. With g = lane / 4, a lane holds rows g and g + 8 of A and column g of B, in
// each half of K. Its accumulators are two columns of the same two rows.
template <class T>
void tensor_core(Thread* lanes, int) {
  const int E = 4 / sizeof(T), K = 8 * E;
  float a[16][K], b[8][K];
  for (int lane = 0; lane < 32; lane++) {
    const T *left = (const T*)lanes[lane].first, *right = (const T*)lanes[lane].second;
    for (int i = 0; i < 4 * E; i++) {
      int word = i / E, k = lane % 4 * E + i % E;
      a[lane / 4 + word % 2 * 8][k + word / 2 * K / 2] = left[i];
      if (word < 2) b[lane / 4][k + word * K / 2] = right[i];
    }
  }
  for (int lane = 0; lane < 32; lane++) {
    float* c = (float*)lanes[lane].result;
    for (int i = 0; i < 4; i++) c[i] = dot(a, b, lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2, c[i]);
  }
}

// AMD's 16x16 MFMA. A lane holds row lane % 16 of A and that column of B, in quarter lane / 16 of
// K. Its accumulators are four rows of the same column.
template <class T>
void matrix_core(Thread* lanes, int) {
  const int E = 8 / sizeof(T), K = 4 * E;
  float a[16][K], b[16][K];
  for (int lane = 0; lane < 64; lane++) {
    for (int i = 0; i < E; i++) {
      a[lane % 16][lane / 16 * E + i] = ((const T*)lanes[lane].first)[i];
      b[lane % 16][lane / 16 * E + i] = ((const T*)lanes[lane].second)[i];
    }
  }
  for (int lane = 0; lane < 64; lane++) {
    float* c = (float*)lanes[lane].result;
    for (int i = 0; i < 4; i++) c[i] = dot(a, b, lane / 16 * 4 + i, lane % 16, c[i]);
  }
}

__attribute__((destructor)) void release_stacks() {
  if (stacks) munmap(stacks, ALL_STACK_BYTES);
}

}  // namespace

int block_index() { return block; }
int thread_index() { return self; }
char* shared_memory() { return shared; }
void sync_block() { wait(AT_BLOCK); }
void sync_warp() { warp_wide(nullptr, nullptr, nullptr, nullptr); }

// If this is set, it sees every access, so that bank conflicts and uncoalesced loads can be counted.
// `site` identifies the instruction. An address in shared memory is an offset.
extern "C" {
__attribute__((visibility("default"))) void (*access_observer)(
    const void* site, int block, int thread, u64 address, int bytes, bool is_shared, bool writes);
}

static void observe(const void* site, const void* address, int bytes, bool writes) {
  if (!access_observer) return;
  u64 offset = (const char*)address - shared;
  bool is_shared = offset < SHARED_BYTES;
  access_observer(site, block, self, is_shared ? offset : u64(address), bytes, is_shared, writes);
}

void check_access(const void* address, int bytes, bool writes) {
  observe(__builtin_return_address(0), address, bytes, writes);
  check(address, bytes, writes);
}

static void check(const void* address, int bytes, bool writes) {
  if (u64(address) & (bytes - 1)) fail(FAILED_ALIGNMENT, bytes);
  u64 offset = (const char*)address - shared;
  if (offset >= SHARED_BYTES) return writes ? note_write(address, bytes) : void();
  if (offset + bytes > shared_size) return fail(FAILED_BOUNDS, offset + bytes - 1, shared_size);
  for (u64 at = offset / GRAIN; at * GRAIN < offset + bytes; at++) {
    Shadow& shadow = shadows[at];
    if (shadow.written == IN_FLIGHT) return fail(FAILED_RACE, at * GRAIN);
    bool is_safe = writes ? is_ordered(shadow.read, shadow.reader) : shadow.written >= block_began;
    // Two bytes share a shadow, so neighbours may each write one.
    is_safe &= (writes && bytes < GRAIN) || is_ordered(shadow.written, shadow.writer);
    if (!is_safe) fail(FAILED_RACE, at * GRAIN);
    if (writes) shadow.written = now, shadow.writer = self;
    else note_read(shadow);
  }
}

u32 shuffle_word(u32 word, int lane) {
  auto exchange = [](Thread* lanes, int count) {
    for (int n = 0; n < count; n++) {
      int source = *(const int*)lanes[n].second & (warp - 1);
      *(u32*)lanes[n].result = source < count ? *(const u32*)lanes[source].first : ~0u;
    }
  };
  u32 result = 0;
  warp_wide(exchange, &result, &word, &lane);
  return result;
}

// An asynchronous copy completes as late as hardware may let it: when its thread waits for it.
void start_copy(void* target, const void* source, int bytes, bool exists) {
  Thread& own = threads[self];
  const void* site = __builtin_return_address(0);
  if (exists) observe(site, source, bytes, false), check(source, bytes, false);
  observe(site, target, bytes, true), check(target, bytes, true);
  u64 offset = (char*)target - shared;
  bool fits = offset < SHARED_BYTES && offset + bytes <= shared_size;
  if (!fits || own.copy_count == MAX_COPIES) return fail(FAILED_RACE, offset);
  for (int n = 0; n < bytes; n += GRAIN) shadows[(offset + n) / GRAIN].written = IN_FLIGHT;
  own.copies[own.copy_count++] = {target, exists ? source : nullptr, bytes, own.groups};
}

void commit_copies() { threads[self].groups++; }

void finish_copies(int pending) {
  Thread& own = threads[self];
  int done = 0;
  for (; done < own.copy_count && own.copies[done].group < own.groups - pending; done++) {
    const Copy& copy = own.copies[done];
    if (copy.source) memcpy(copy.target, copy.source, copy.bytes);
    else memset(copy.target, 0, copy.bytes);
    Shadow* shadow = shadows + ((char*)copy.target - shared) / GRAIN;
    for (int n = 0; n < copy.bytes / GRAIN; n++) shadow[n].written = now;
  }
  memmove(own.copies, own.copies + done, (own.copy_count -= done) * sizeof(Copy));
}

void load_matrices(u32* words, const void* row) {
  read_matrices<false>(__builtin_return_address(0), words, row);
}
void load_matrices_transposed(u32* words, const void* row) {
  read_matrices<true>(__builtin_return_address(0), words, row);
}
void pack_f16(u32* word, float lo, float hi) { *word = f16(lo).bits | u32(f16(hi).bits) << 16; }
void pack_bf16(u32* word, float lo, float hi) { *word = bf16(lo).bits | u32(bf16(hi).bits) << 16; }

#define MMA(name, instruction) \
  void name(float* c, const u32* a, const u32* b) { warp_wide(instruction, c, a, b); }
MMA(mma_m16n8k16_f16, tensor_core<f16>)
MMA(mma_m16n8k16_bf16, tensor_core<bf16>)
MMA(mma_m16n8k8_tf32, tensor_core<tf32>)
MMA(mma_m16n16k16_f16, matrix_core<f16>)
MMA(mma_m16n16k16_bf16, matrix_core<bf16>)
MMA(mma_m16n16k8_tf32, matrix_core<tf32>)

float half_to_float(u16 bits) {
  u32 sign = u32(bits & 0x8000) << 16, magnitude = u32(bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return bits_as<float>(sign | 0x7f800000 | magnitude);
  if (!(bits & 0x7c00)) return bits_as<float>(sign | bits_as<u32>((bits & 0x3ff) * 0x1p-24f));
  return bits_as<float>(sign | (magnitude + (112 << 23)));
}

u16 float_to_half(float x) {
  u32 wide = bits_as<u32>(x) & 0x7fffffff, sign = bits_as<u32>(x) >> 16 & 0x8000;
  if (wide >= 0x477ff000) return sign | (wide > 0x7f800000 ? 0x7e00 : 0x7c00);
  // Adding 0.5 leaves the rounded bits of a subnormal at the low end of the sum.
  if (wide < 0x38800000) return sign | (bits_as<u32>(bits_as<float>(wide) + 0.5f) & 0x7ff);
  return sign | (wide - (112 << 23) + 0xfff + (wide >> 13 & 1)) >> 13;
}

// Runs a launch. Returns false if there is no memory for the fibers' stacks.
static bool run_grid(const Entry* kernel, const i64* given, int blocks, int shared_bytes) {
  if (!stacks) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* pages = mmap(nullptr, ALL_STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (pages == MAP_FAILED) return false;
    stacks = (char*)pages;
  }
  while (fiber_count < kernel->threads) start_fiber(fiber_count++);
  entry = kernel, arguments = given, warp = kernel->warp, shared_size = shared_bytes;
  for (block = 0; block < blocks; block++) {
    memset(shared, 0xff, shared_bytes);
    run_block(kernel->threads);
    for (int t = 0; t < kernel->threads; t++) {
      self = t;
      if (threads[t].copy_count) fail(FAILED_RACE, (char*)threads[t].copies->target - shared);
      commit_copies(), finish_copies(0);
    }
  }
  return true;
}
