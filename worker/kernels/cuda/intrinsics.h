// All that the kernels use of CUDA's libraries. worker/kernels/emulator/intrinsics.h has the same
// for a CPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "worker/kernels/cuda/stream.h"

namespace lockstep::cuda {

template <typename... Parameters, typename... Arguments>
void Launch(void (*kernel)(Parameters...), dim3 grid, unsigned threads, Arguments... arguments) {
  kernel<<<grid, threads, 0, CurrentStream()>>>(arguments...);
  CheckLaunch();
}

// Pairs are rounded to the nearest, with `low` in the low bits. Fp8 saturates.
__device__ inline uint32_t PairToBf16(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ inline uint32_t PairToFp16(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ inline uint32_t PairToFp8(float low, float high, bool e5m2) {
  return e5m2 ? __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E5M2)
              : __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

__device__ inline float Fp16ToFloat(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

// The emulator counts traffic here.
__device__ inline void NoteAccess(const void* /*at*/, int /*bytes*/, bool /*write*/) {}

}  // namespace lockstep::cuda
