// The precisions that weights are exported in, and the loops over their elements.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

namespace lockstep {

struct Precision {
  std::string_view name;   // In a job.
  std::string_view dtype;  // In safetensors.
  std::string_view torch;  // In config.json.
  int64_t bytes;
};

inline constexpr std::array<Precision, 3> kPrecisions = {{{"fp32", "F32", "float32", 4},
                                                          {"bf16", "BF16", "bfloat16", 2},
                                                          {"fp16", "F16", "float16", 2}}};

// By name or dtype. Null if there is none.
const Precision* FindPrecision(std::string_view name);

// Rounds to the nearest, and ties to even. False if a finite value is too large for `to`.
bool Convert(const Precision& from, std::span<const char> source, const Precision& to,
             std::span<char> target);

// `source` is a row-major matrix with so many rows.
void Transpose(const Precision& precision, std::span<const char> source, int64_t rows,
               std::span<char> target);

}  // namespace lockstep
