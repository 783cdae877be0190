// Checks the emulator's matrix instructions against the vendors' own statements of their layouts.
// It follows the emulator's source in one translation unit, and prints how many values differ.
#include <cuda.h>
#include <stdio.h>

#include <cute/tensor.hpp>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

#define SAME_FIELD(ours, theirs) \
  static_assert(offsetof(CudaKernelNode, ours) == offsetof(CUDA_KERNEL_NODE_PARAMS, theirs));
static_assert(sizeof(CudaKernelNode) == sizeof(CUDA_KERNEL_NODE_PARAMS));
SAME_FIELD(function, func)
SAME_FIELD(grid, gridDimX)
SAME_FIELD(block, blockDimX)
SAME_FIELD(shared_bytes, sharedMemBytes)
SAME_FIELD(parameters, kernelParams)
SAME_FIELD(extra, extra)

void* resolve(void* address, i64) { return address; }
void note_write(const void*, int) {}

template <class T>
T make(float x) { return T(x); }
template <>
tf32 make<tf32>(float x) { return {bits_as<u32>(x)}; }

// Runs an instruction on random integers. Each layout maps (lane, value) to an index, which is
// column-major in A[m][k], B[n][k] and C[m][n], as in CuTe.
template <class T, class A, class B, class C>
void check_mma(const char* name, void (*run)(Thread*, int), int lanes, int N, int K, A a, B b, C c) {
  float left[256], right[256], before[256], sums[64][4];
  T given[2][64][8];
  for (int n = 0; n < 256; n++) left[n] = rand() % 99, right[n] = rand() % 99, before[n] = n;
  for (int lane = 0; lane < lanes; lane++) {
    for (int v = 0; v < 16 * K / lanes; v++) given[0][lane][v] = make<T>(left[a(lane, v)]);
    for (int v = 0; v < N * K / lanes; v++) given[1][lane][v] = make<T>(right[b(lane, v)]);
    for (int v = 0; v < 4; v++) sums[lane][v] = before[c(lane, v)];
    threads[lane].first = given[0][lane], threads[lane].second = given[1][lane];
    threads[lane].result = sums[lane];
  }
  run(threads, lanes);
  int wrong = 0;
  for (int n = 0; n < 4 * lanes; n++) {
    int at = c(n / 4, n % 4);
    float sum = before[at];
    for (int k = 0; k < K; k++) sum += left[at % 16 + 16 * k] * right[at / 16 + N * k];
    wrong += sum != sums[n / 4][n % 4];
  }
  printf("%s %d\n", name, wrong);
}

template <class T, class Instruction>
void check_tensor_core(const char* name) {
  using Traits = cute::MMA_Traits<Instruction>;
  typename Traits::Shape_MNK shape;
  check_mma<T>(name, tensor_core<T>, 32, cute::get<1>(shape), cute::get<2>(shape),
               typename Traits::ALayout(), typename Traits::BLayout(), typename Traits::CLayout());
}

// The maps are those that AMD's Matrix Instruction Calculator gives for CDNA 3.
template <class T>
void check_matrix_core(const char* name, int K) {
  auto operand = [=](int lane, int v) { return lane % 16 + 16 * (K / 4 * (lane / 16) + v); };
  auto result = [](int lane, int v) { return 4 * (lane / 16) + v + 16 * (lane % 16); };
  check_mma<T>(name, matrix_core<T>, 64, 16, K, operand, operand, result);
}

// CuTe's layouts of a copy map (lane, bit) to a bit of the whole.
template <bool Transposed, class Instruction>
void check_ldmatrix(const char* name) {
  typename cute::Copy_Traits<Instruction>::SrcLayout source;
  typename cute::Copy_Traits<Instruction>::DstLayout target;
  u16 rows[32][8], loaded[32][8];
  for (int n = 0; n < 256; n++) rows[n / 8][n % 8] = source(n / 8, n % 8 * 16) / 16;
  for (int n = 0; n < 32; n++) threads[n].first = rows[n], threads[n].result = loaded[n];
  ldmatrix<Transposed>(threads, 32);
  int wrong = 0;
  for (int n = 0; n < 256; n++) wrong += loaded[n / 8][n % 8] != target(n / 8, n % 8 * 16) / 16;
  printf("%s %d\n", name, wrong);
}

int main() {
  check_tensor_core<f16, cute::SM80_16x8x16_F32F16F16F32_TN>("mma.f16");
  check_tensor_core<bf16, cute::SM80_16x8x16_F32BF16BF16F32_TN>("mma.bf16");
  check_tensor_core<tf32, cute::SM80_16x8x8_F32TF32TF32F32_TN>("mma.tf32");
  check_ldmatrix<false, cute::SM75_U32x4_LDSM_N>("ldmatrix");
  check_ldmatrix<true, cute::SM75_U16x8_LDSM_T>("ldmatrix.trans");
  check_matrix_core<f16>("mfma.f16", 16);
  check_matrix_core<bf16>("mfma.bf16", 16);
  check_matrix_core<tf32>("mfma.xf32", 8);
  // This one must disagree, or the check could not fail.
  check_ldmatrix<false, cute::SM75_U16x8_LDSM_T>("mismatched");
}
