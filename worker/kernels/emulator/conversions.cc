// The GPU's conversions between number formats, by libtorch's.

#include <algorithm>

#include "c10/util/BFloat16.h"
#include "c10/util/Float8_e4m3fn.h"
#include "c10/util/Float8_e5m2.h"
#include "c10/util/Half.h"
#include "worker/kernels/emulator/intrinsics.h"
#include "worker/kernels/fp8_format.h"

namespace lockstep::cuda {
namespace {

template <typename Number>
uint32_t Pair(float low, float high) {
  return Number(low).x | uint32_t{Number(high).x} << (8 * sizeof(Number));
}

}  // namespace

uint32_t PairToBf16(float low, float high) { return Pair<c10::BFloat16>(low, high); }

uint32_t PairToFp16(float low, float high) { return Pair<c10::Half>(low, high); }

uint32_t PairToFp8(float low, float high, bool e5m2) {
  const float largest = Fp8Largest(e5m2);
  low = std::clamp(low, -largest, largest);
  high = std::clamp(high, -largest, largest);
  return e5m2 ? Pair<c10::Float8_e5m2>(low, high) : Pair<c10::Float8_e4m3fn>(low, high);
}

float Fp16ToFloat(uint16_t bits) { return c10::Half(bits, c10::Half::from_bits()); }

}  // namespace lockstep::cuda
