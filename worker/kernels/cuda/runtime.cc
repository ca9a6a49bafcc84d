// What only a real GPU has: streams, cuBLASLt, and the table's place in the program.

#include <cublasLt.h>

#include "ATen/cuda/CUDAContextLight.h"
#include "ATen/cuda/Exceptions.h"
#include "c10/cuda/CUDAException.h"
#include "c10/cuda/CUDAGuard.h"
#include "worker/kernels/cuda/stream.h"
#include "worker/kernels/cuda/table.h"

namespace lockstep {
namespace cuda {
namespace {

// What NVIDIA recommends for Hopper and later. libtorch's allocator hands the same block out again.
constexpr size_t kWorkspaceBytes = 32 << 20;

cudaDataType TypeOf(const at::Tensor& x) {
  if (x.scalar_type() == at::kFloat8_e4m3fn) return CUDA_R_8F_E4M3;
  if (x.scalar_type() == at::kFloat8_e5m2) return CUDA_R_8F_E5M2;
  if (x.scalar_type() == at::kBFloat16) return CUDA_R_16BF;
  TORCH_CHECK(x.scalar_type() == at::kFloat, "a product in fp8 cannot give ", x.scalar_type());
  return CUDA_R_32F;
}

// cuBLASLt is column-major, so it sees the transpose of `x`.
cublasLtMatrixLayoutOpaque_t LayoutOf(const at::Tensor& x) {
  cublasLtMatrixLayoutOpaque_t layout = {};
  TORCH_CUDABLAS_CHECK(
      cublasLtMatrixLayoutInit(&layout, TypeOf(x), x.size(1), x.size(0), x.size(1)));
  return layout;
}

}  // namespace

cudaStream_t CurrentStream() { return c10::cuda::getCurrentCUDAStream(); }

void CheckLaunch() { C10_CUDA_KERNEL_LAUNCH_CHECK(); }

// libtorch's `_scaled_mm` cannot add to its output.
void MultiplyInFp8(const at::Tensor& out, const Fp8Matrix& a, const Fp8Matrix& b) {
  const c10::cuda::CUDAGuard guard(out.device());
  cublasLtMatmulDescOpaque_t product = {};
  TORCH_CUDABLAS_CHECK(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
    TORCH_CUDABLAS_CHECK(cublasLtMatmulDescSetAttribute(
        &product, name, static_cast<const void*>(&value), sizeof value));
  };
  // It computes the transpose of `out`, so `b` comes first.
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, b.scale.data_ptr());
  set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, a.scale.data_ptr());
  // The faster sum loses bits, which only the forward pass can spare.
  set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(TypeOf(a.data) == CUDA_R_8F_E4M3));
  auto first = LayoutOf(b.data);
  auto second = LayoutOf(a.data);
  auto result = LayoutOf(out);

  cublasLtMatmulPreferenceOpaque_t preference = {};
  TORCH_CUDABLAS_CHECK(cublasLtMatmulPreferenceInit(&preference));
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
    TORCH_CUDABLAS_CHECK(
        cublasLtMatmulPreferenceSetAttribute(&preference, name, &value, sizeof value));
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
  // It would assume 256 bytes, and a gradient in a bucket has only 64.
  const auto address = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(out.data_ptr()) | 256);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, address & -address);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, address & -address);

  // The library remembers its answer for each shape.
  cublasLtHandle_t handle = at::cuda::getCurrentCUDABlasLtHandle();
  cublasLtMatmulHeuristicResult_t best = {};
  int found = 0;
  TORCH_CUDABLAS_CHECK(cublasLtMatmulAlgoGetHeuristic(handle, &product, &first, &second, &result,
                                                      &result, &preference, 1, &best, &found));
  TORCH_CHECK(found > 0, "cuBLASLt has no product in fp8 for ", a.data.sizes(), " and ",
              b.data.sizes());

  const at::Tensor workspace = out.new_empty({kWorkspaceBytes}, at::kByte);
  const float alpha = 1;
  const float beta = out.scalar_type() == at::kFloat ? 1 : 0;
  TORCH_CUDABLAS_CHECK(cublasLtMatmul(handle, &product, &alpha, b.data.data_ptr(), &first,
                                      a.data.data_ptr(), &second, &beta, out.data_ptr(), &result,
                                      out.data_ptr(), &result, &best.algo, workspace.data_ptr(),
                                      kWorkspaceBytes, CurrentStream()));
}

}  // namespace cuda

const DeviceKernels* LinkedKernels() {
  static const DeviceKernels linked = {c10::kCUDA, cuda::Table(), [](c10::Device device) {
                                         const auto* gpu =
                                             at::cuda::getDeviceProperties(device.index());
                                         return gpu->major * 10 + gpu->minor >= 89;
                                       }};
  return &linked;
}

}  // namespace lockstep
