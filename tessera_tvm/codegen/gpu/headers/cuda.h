// The platform header for NVIDIA GPUs, which NVRTC compiles. It needs no toolkit headers.
#define DEVICE __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)
#define UNROLL _Pragma("unroll")
#define COPY_BYTES memcpy
#define MATH_1(name)                                        \
  DEVICE float math_##name(float x) { return name##f(x); } \
  DEVICE double math_##name(double x) { return name(x); }
#define MATH_2(name)                                                    \
  DEVICE float math_##name(float x, float y) { return name##f(x, y); } \
  DEVICE double math_##name(double x, double y) { return name(x, y); }

DEVICE int block_index() { return blockIdx.x; }
DEVICE int thread_index() { return threadIdx.x; }
DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE u32 shuffle_word(u32 word, int lane) { return __shfl_sync(~0u, word, lane); }
DEVICE bool set_if_zero(int* flag, int value) { return atomicCAS(flag, 0, value) == 0; }
DEVICE void* resolve(void* address, i64) { return address; }

DEVICE char* shared_memory() {
  extern __shared__ __attribute__((aligned(128))) char memory[];
  return memory;
}

// An access uses one of CUDA's own vector types, because the compiler may split any other struct.
template <int Bytes> struct AccessType;
template <> struct AccessType<1> { typedef u8 Type; };
template <> struct AccessType<2> { typedef u16 Type; };
template <> struct AccessType<4> { typedef u32 Type; };
template <> struct AccessType<8> { typedef uint2 Type; };
template <> struct AccessType<16> { typedef uint4 Type; };

template <class T>
DEVICE T read(const T* source) {
  auto raw = *(const typename AccessType<sizeof(T)>::Type*)source;
  T value;
  memcpy(&value, &raw, sizeof value);
  return value;
}

template <class T>
DEVICE void write(T* target, T value) {
  typename AccessType<sizeof(T)>::Type raw;
  memcpy(&raw, &value, sizeof value);
  *(decltype(raw)*)target = raw;
}

DEVICE float fused(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE double fused(double a, double b, double c) { return fma(a, b, c); }

DEVICE float hardware_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float half_to_float(u16 bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

DEVICE u16 float_to_half(float x) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

#if __CUDA_ARCH__ >= 800
DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Unless the source `exists`, nothing is read and the target becomes zero.
template <int Bytes>
DEVICE void copy_async(void* target, const void* source, bool exists) {
  u32 address = shared_address(target), count = exists ? Bytes : 0;
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"(address), "l"(source), "r"(count) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 ::"r"(address), "l"(source), "n"(Bytes), "r"(count) : "memory");
  }
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
DEVICE void wait_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }

#define LOAD_MATRICES(name, modifier)                                                        \
  DEVICE void name(u32* words, const void* row) {                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])            \
                 : "r"(shared_address(row))                                                  \
                 : "memory");                                                                \
  }
LOAD_MATRICES(load_matrices, "")
LOAD_MATRICES(load_matrices_transposed, ".trans")

#define MMA(shape, type)                                                                  \
  DEVICE void mma_##shape##_##type(float* c, const u32* a, const u32* b) {                \
    asm volatile("mma.sync.aligned." #shape ".row.col.f32." #type "." #type ".f32 "       \
                 "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                  \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                         \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));     \
  }
MMA(m16n8k16, f16)
MMA(m16n8k16, bf16)
MMA(m16n8k8, tf32)

#define PACK(type)                                                                 \
  DEVICE void pack_##type(u32* word, float low, float high) {                      \
    asm("cvt.rn." #type "x2.f32 %0, %1, %2;" : "=r"(*word) : "f"(high), "f"(low)); \
  }
PACK(f16)
PACK(bf16)

template <int Count>
DEVICE void round_to_tf32(u32* words) {
  UNROLL
  for (int n = 0; n < Count; n++) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(words[n]) : "f"(__uint_as_float(words[n])));
  }
}
#endif
