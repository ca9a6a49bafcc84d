// What the kernels share. Highway compiles it once for each instruction set, hence the guard.
#if defined(LOCKSTEP_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_VECTORS_INL_H
#undef LOCKSTEP_VECTORS_INL_H
#else
#define LOCKSTEP_VECTORS_INL_H
#endif

#include <cstdint>

#include "worker/kernels/cpu/targets.h"
// Highway must follow the choice of targets.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

namespace hn = ::hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kTag;
using Vector = hn::Vec<hn::ScalableTag<float>>;
inline constexpr int64_t kLanes = hn::MaxLanes(kTag);

HWY_INLINE Vector Splat(float value) { return hn::Set(kTag, value); }

// A vector's place in rows of equal length. The last may be partial.
template <bool kWhole>
struct Place {
  int64_t index;
  int64_t count;

  HWY_INLINE Vector Load(const float* row, float beyond = 0) const {
    return kWhole ? hn::LoadU(kTag, row + index)
                  : hn::LoadNOr(Splat(beyond), kTag, row + index, count);
  }
  HWY_INLINE void Prefetch(const float* row) const { __builtin_prefetch(row + index); }
  HWY_INLINE void Store(Vector value, float* row) const {
    if (kWhole) {
      hn::StoreU(value, kTag, row + index);
    } else {
      hn::StoreN(value, kTag, row + index, count);
    }
  }
};

// Calls `body` with each Place of a row of `length` floats.
template <typename Body>
HWY_INLINE HWY_FLATTEN void ForEachVector(int64_t length, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes) body(Place<true>{i, kLanes});
  if (i < length) body(Place<false>{i, length - i});
}

// e^x for x up to 88. Unlike Highway's, it passes NaN on, which is how a diverged step is noticed.
// Results below 1e-27 become zero, so that no later product is subnormal and slow.
HWY_INLINE Vector Exp(Vector x) {
  // Adding this rounds to a whole number, and leaves that and the exponent's bias in the low bits.
  const Vector rounder = Splat(0x1.8p23F + 127);
  const Vector shifted = hn::MulAdd(x, Splat(1.44269504F), rounder);
  const Vector whole = hn::Sub(shifted, rounder);
  // ln 2 in two parts, the first of which multiplies exactly.
  const Vector rest =
      hn::NegMulAdd(whole, Splat(1.42860682e-6F), hn::NegMulAdd(whole, Splat(0x1.62e4p-1F), x));
  Vector series = hn::MulAdd(rest, Splat(1.0F / 5040), Splat(1.0F / 720));
  series = hn::MulAdd(series, rest, Splat(1.0F / 120));
  series = hn::MulAdd(series, rest, Splat(1.0F / 24));
  series = hn::MulAdd(series, rest, Splat(1.0F / 6));
  series = hn::MulAdd(series, rest, Splat(0.5F));
  series = hn::MulAdd(series, rest, Splat(1));
  series = hn::MulAdd(series, rest, Splat(1));
  const hn::ScalableTag<uint32_t> bits;
  const Vector power = hn::BitCast(kTag, hn::ShiftLeft<23>(hn::BitCast(bits, shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, Splat(-64)), hn::Mul(series, power));
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
