// Normally distributed values for a box of a tensor, each a function of its position in the whole.
// Hosts and GPUs run this same code.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/base/hash.h"

#ifdef __CUDACC__
#define LOCKSTEP_HOST_DEVICE __host__ __device__
#else
#define LOCKSTEP_HOST_DEVICE
#endif

namespace lockstep {

struct NormalDraw {
  static constexpr int kMaxDimensions = 16;
  struct Dimension {
    int64_t size;    // Of the box.
    int64_t stride;  // In the whole tensor.
  };

  uint64_t key = 0;
  double mean = 0;
  double stddev = 0;
  int64_t origin = 0;  // The position of the box's first element.
  int rank = 0;
  Dimension dimensions[kMaxDimensions] = {};  // The innermost first.

  // Both are row-major: `index` in the box, and the result in the whole tensor.
  LOCKSTEP_HOST_DEVICE int64_t Position(int64_t index) const {
    int64_t position = origin;
    for (int d = 0; d < rank; ++d) {
      position += index % dimensions[d].size * dimensions[d].stride;
      index /= dimensions[d].size;
    }
    return position;
  }

  // The Box-Muller transform of the two halves of a hash.
  LOCKSTEP_HOST_DEVICE float At(int64_t position) const {
    const uint64_t hash = Hash(key, position);
    const float radius = static_cast<float>((hash >> 40) + 1) * 0x1p-24F;
    const float turn = static_cast<float>(hash & 0xffffff) * 0x1p-24F;
    const float standard = sqrtf(-2 * logf(radius)) * cosf(2 * 3.14159265358979F * turn);
    return static_cast<float>(mean + stddev * standard);
  }
};

}  // namespace lockstep
