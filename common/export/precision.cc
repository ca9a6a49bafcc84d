#include "common/export/precision.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace lockstep {
namespace {

class BFloat16 {
 public:
  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    bits_ = std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits_} << 16); }

 private:
  uint16_t bits_;
};

// Calls `use` with a value of the precision's type.
template <typename Use>
bool WithType(const Precision& precision, Use use) {
  if (precision.dtype == "F32") return use(float{});
  return precision.dtype == "BF16" ? use(BFloat16{}) : use(_Float16{});
}

template <typename From, typename To>
bool ConvertAll(std::span<const char> source, std::span<char> target) {
  bool fits = true;
  for (size_t i = 0; i < source.size() / sizeof(From); ++i) {
    From stored;
    std::memcpy(&stored, &source[i * sizeof(From)], sizeof(From));
    const auto value = static_cast<float>(stored);
    const auto result = static_cast<To>(value);
    fits &= std::isinf(value) || !std::isinf(static_cast<float>(result));
    std::memcpy(&target[i * sizeof(To)], &result, sizeof(To));
  }
  return fits;
}

// In strips, whose rows stay in the cache while their columns are taken.
template <size_t Width>
void TransposeAll(const char* source, int64_t rows, int64_t columns, char* target) {
  constexpr int64_t kStrip = 32;
  for (int64_t first = 0; first < rows; first += kStrip) {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = first; row < std::min(rows, first + kStrip); ++row) {
        std::memcpy(target + (column * rows + row) * Width,
                    source + (row * columns + column) * Width, Width);
      }
    }
  }
}

}  // namespace

const Precision* FindPrecision(std::string_view name) {
  for (const Precision& precision : kPrecisions) {
    if (precision.name == name || precision.dtype == name) return &precision;
  }
  return nullptr;
}

bool Convert(const Precision& from, std::span<const char> source, const Precision& to,
             std::span<char> target) {
  return WithType(from, [&]<typename From>(From) {
    return WithType(to, [&]<typename To>(To) { return ConvertAll<From, To>(source, target); });
  });
}

void Transpose(const Precision& precision, std::span<const char> source, int64_t rows,
               std::span<char> target) {
  const auto transpose = precision.bytes == 4 ? TransposeAll<4> : TransposeAll<2>;
  transpose(source.data(), rows, std::ssize(source) / precision.bytes / rows, target.data());
}

}  // namespace lockstep
