#include "worker/comm/shared/sum.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace lockstep {
namespace {

template <typename T, typename Wide>
[[gnu::always_inline]] inline void Sum(std::byte* result, std::span<const std::byte* const> terms,
                                       size_t bytes) {
  constexpr size_t kBlock = 512;
  Wide sums[kBlock];
  for (size_t begin = 0; begin < bytes / sizeof(T); begin += kBlock) {
    const size_t count = std::min(kBlock, bytes / sizeof(T) - begin);
    const T* first = reinterpret_cast<const T*>(terms[0]) + begin;
    for (size_t i = 0; i < count; ++i) sums[i] = first[i];
    for (const std::byte* term : terms.subspan(1)) {
      const T* next = reinterpret_cast<const T*>(term) + begin;
      for (size_t i = 0; i < count; ++i) sums[i] += static_cast<Wide>(next[i]);
    }
    T* target = reinterpret_cast<T*>(result) + begin;
    for (size_t i = 0; i < count; ++i) target[i] = sums[i];
  }
}

template <typename T, typename Wide>
[[gnu::target("avx2")]] void SumWithAvx2(std::byte* result, std::span<const std::byte* const> terms,
                                         size_t bytes) {
  Sum<T, Wide>(result, terms, bytes);
}

template <typename T, typename Wide = T>
SumFunction Fastest() {
  if (__builtin_cpu_supports("avx2")) return SumWithAvx2<T, Wide>;
  return [](std::byte* result, std::span<const std::byte* const> terms, size_t bytes) {
    Sum<T, Wide>(result, terms, bytes);
  };
}

}  // namespace

SumFunction SumOf(c10::ScalarType dtype) {
  // Unsigned sums wrap around, and have the bits of the signed ones.
  switch (dtype) {
    case c10::kFloat:
    case c10::kComplexFloat:
      return Fastest<float>();
    case c10::kDouble:
    case c10::kComplexDouble:
      return Fastest<double>();
    case c10::kHalf:
      return Fastest<c10::Half, float>();
    case c10::kBFloat16:
      return Fastest<c10::BFloat16, float>();
    case c10::kBool:
      return Fastest<bool, int>();
    case c10::kByte:
    case c10::kChar:
      return Fastest<uint8_t>();
    case c10::kShort:
      return Fastest<uint16_t>();
    case c10::kInt:
      return Fastest<uint32_t>();
    case c10::kLong:
      return Fastest<uint64_t>();
    default:
      throw std::invalid_argument(std::string("cannot sum tensors of ") + c10::toString(dtype));
  }
}

}  // namespace lockstep
