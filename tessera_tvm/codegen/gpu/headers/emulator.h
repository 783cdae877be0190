// The platform header for the emulator. emulator.cc defines the functions that are declared here.
#define DEVICE inline __attribute__((always_inline))
#define KERNEL(threads) static void
#define UNROLL
#define CHECK_BOUNDS
#define COPY_BYTES __builtin_memcpy
#define MATH_1(name)                                                    \
  DEVICE float math_##name(float x) { return __builtin_##name##f(x); } \
  DEVICE double math_##name(double x) { return __builtin_##name(x); }
#define MATH_2(name)                                                                \
  DEVICE float math_##name(float x, float y) { return __builtin_##name##f(x, y); } \
  DEVICE double math_##name(double x, double y) { return __builtin_##name(x, y); }

int block_index();
int thread_index();
void sync_block();
void sync_warp();
u32 shuffle_word(u32 word, int lane);
char* shared_memory();
// Returns the host address of a range of device memory, or null if it is not allocated.
void* resolve(void* address, i64 bytes);
// Tells the driver of a write to global memory, which must not race with another stream.
void note_write(const void* address, int bytes);
// Checks an access for its alignment and, in shared memory, for races.
void check_access(const void* address, int bytes, bool writes);

DEVICE bool set_if_zero(int* flag, int value) { return !*flag && (*flag = value); }

template <class T>
DEVICE T read(const T* source) {
  check_access(source, sizeof(T), false);
  T value;
  __builtin_memcpy(&value, (const void*)source, sizeof value);
  return value;
}

template <class T>
DEVICE void write(T* target, T value) {
  check_access(target, sizeof(T), true);
  __builtin_memcpy((void*)target, &value, sizeof value);
}

DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }
DEVICE float hardware_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
float half_to_float(u16 bits);
u16 float_to_half(float x);

void start_copy(void* target, const void* source, int bytes, bool exists);
void commit_copies();
void finish_copies(int pending);
template <int Bytes>
DEVICE void copy_async(void* target, const void* source, bool exists) {
  start_copy(target, source, Bytes, exists);
}
template <int Pending>
DEVICE void wait_copies() { finish_copies(Pending); }

void load_matrices(u32* words, const void* row);
void load_matrices_transposed(u32* words, const void* row);
void pack_f16(u32* word, float low, float high);
void pack_bf16(u32* word, float low, float high);

#define MMA(name) void name(float* c, const u32* a, const u32* b);
MMA(mma_m16n8k16_f16) MMA(mma_m16n8k16_bf16) MMA(mma_m16n8k8_tf32)
MMA(mma_m16n16k16_f16) MMA(mma_m16n16k16_bf16) MMA(mma_m16n16k8_tf32)
#undef MMA

// Describes a kernel. The emulated driver looks it up by the kernel's name.
struct Entry {
  void (*run)(const i64* arguments);
  int argument_count, threads, warp, shared_limit;
};

// Calls a kernel, converting each argument to the type of its parameter.
template <class Kernel, class... Given>
DEVICE void apply(Kernel kernel, const i64*, void (*)(), Given... given) { kernel(given...); }
template <class Kernel, class Next, class... Rest, class... Given>
DEVICE void apply(Kernel kernel, const i64* arguments, void (*)(Next, Rest...), Given... given) {
  apply(kernel, arguments + 1, (void (*)(Rest...))nullptr, given..., Next(*arguments));
}

#define ENTRY(name, ...)                                                            \
  extern "C" __attribute__((visibility("default"))) const Entry name##_entry = {   \
      [](const i64* arguments) { apply(name, arguments, name); }, __VA_ARGS__};
