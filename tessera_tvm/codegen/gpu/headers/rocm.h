// The platform header for AMD's CDNA GPUs, which Clang compiles. It needs none of ROCm's headers.
#define DEVICE __attribute__((device, always_inline)) inline
#define KERNEL(threads) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void
#define UNROLL _Pragma("unroll")
#define COPY_BYTES __builtin_memcpy
#define OCML extern "C" __attribute__((device))
#define MATH_1(name)                                                    \
  OCML float __ocml_##name##_f32(float);                                \
  OCML double __ocml_##name##_f64(double);                              \
  DEVICE float math_##name(float x) { return __ocml_##name##_f32(x); } \
  DEVICE double math_##name(double x) { return __ocml_##name##_f64(x); }
#define MATH_2(name)                                                                \
  OCML float __ocml_##name##_f32(float, float);                                     \
  OCML double __ocml_##name##_f64(double, double);                                  \
  DEVICE float math_##name(float x, float y) { return __ocml_##name##_f32(x, y); } \
  DEVICE double math_##name(double x, double y) { return __ocml_##name##_f64(x, y); }

DEVICE int block_index() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }

DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

DEVICE u32 shuffle_word(u32 x, int lane) { return __builtin_amdgcn_ds_bpermute(lane << 2, x); }

DEVICE bool set_if_zero(int* flag, int value) {
  int zero = 0;
  return __atomic_compare_exchange_n(flag, &zero, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
}

DEVICE void* resolve(void* address, i64) { return address; }

DEVICE char* shared_memory() {
  extern __attribute__((shared, aligned(16))) char memory[];
  return memory;
}

template <class T>
DEVICE T read(const T* source) { return *source; }
template <class T>
DEVICE void write(T* target, T value) { *target = value; }

DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }
DEVICE float hardware_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float half_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE u16 float_to_half(float x) { return __builtin_bit_cast(u16, _Float16(x)); }

#define MMA(name, instruction, Element)                                                      \
  DEVICE void name(float* c, const u32* a, const u32* b) {                                   \
    typedef float Accumulator __attribute__((vector_size(16)));                              \
    typedef u32 Words __attribute__((vector_size(8)));                                       \
    typedef Element Operand __attribute__((vector_size(8)));                                 \
    Accumulator acc = {c[0], c[1], c[2], c[3]};                                              \
    acc = instruction(Operand(Words{a[0], a[1]}), Operand(Words{b[0], b[1]}), acc, 0, 0, 0); \
    c[0] = acc[0], c[1] = acc[1], c[2] = acc[2], c[3] = acc[3];                              \
  }
MMA(mma_m16n16k16_f16, __builtin_amdgcn_mfma_f32_16x16x16f16, _Float16)
MMA(mma_m16n16k16_bf16, __builtin_amdgcn_mfma_f32_16x16x16bf16_1k, short)
#ifdef __gfx942__
MMA(mma_m16n16k8_tf32, __builtin_amdgcn_mfma_f32_16x16x8_xf32, float)
#endif
