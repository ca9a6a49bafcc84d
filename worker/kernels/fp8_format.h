// How a tensor is scaled into fp8, alike on every device.
#pragma once

namespace lockstep {

// The largest finite value: of e5m2, which gradients take for its range, or else of e4m3.
constexpr float Fp8Largest(bool e5m2) { return e5m2 ? 57344.0F : 448.0F; }

// A tensor's largest magnitude counts as at least this, so that zeros have a finite scale.
inline constexpr float kFp8SmallestRange = 1e-30F;

// Both sides of a matrix are padded with zeros to a multiple of this, which cuBLASLt needs.
inline constexpr int kFp8Alignment = 16;

}  // namespace lockstep
