#include "worker/device/peak.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <fstream>

namespace lockstep {
namespace {

// Enough independent sums to fill two pipelines, and few enough for sixteen registers.
constexpr int kChains = 12;
constexpr int kRounds = 8192;

// Returns how many floating-point operations it did. The file is compiled with contraction, so that
// a multiplication and an addition become one instruction where the target has it.
template <typename Vector>
[[gnu::always_inline]] inline double MultiplyInRegisters() {
  volatile float opaque = 0.5F;
  const Vector half = Vector{} + opaque;
  Vector sums[kChains];
  for (Vector& sum : sums) sum = Vector{} + opaque;
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll kChains
    for (Vector& sum : sums) sum = sum * half + half;
  }
  for (const Vector& sum : sums) {
    for (size_t lane = 0; lane < sizeof(Vector) / sizeof(float); ++lane) opaque = sum[lane];
  }
  return 2.0 * kRounds * kChains * sizeof(Vector) / sizeof(float);
}

using Floats4 [[gnu::vector_size(16)]] = float;
using Floats8 [[gnu::vector_size(32)]] = float;
using Floats16 [[gnu::vector_size(64)]] = float;

[[gnu::target("avx512f")]] double BurstOfAvx512() { return MultiplyInRegisters<Floats16>(); }
[[gnu::target("avx2,fma")]] double BurstOfAvx2() { return MultiplyInRegisters<Floats8>(); }
double BurstOfSse() { return MultiplyInRegisters<Floats4>(); }

// The bursts are so short that some run undisturbed even on a crowded machine.
double MeasureCore() {
  const auto burst = __builtin_cpu_supports("avx512f") ? BurstOfAvx512
                     : __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? BurstOfAvx2
                                                                                       : BurstOfSse;
  double best = 0;
  for (int i = 0; i < 200; ++i) {
    const auto start = std::chrono::steady_clock::now();
    const double operations = burst();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, operations / seconds.count());
  }
  return best;
}

struct Gpu {
  std::string_view name;
  // TFLOP/s. Products of 16-bit types accumulate in fp32.
  double fp32;
  double fp16;
  double bf16;
};

// The first whose name occurs in the driver's, as whole words, counts.
constexpr auto kGpus = std::to_array<Gpu>({
    {"GB200", 80, 2500, 2500},
    {"B200", 75, 2250, 2250},
    {"H200 NVL", 60, 835, 835},
    {"H200", 67, 989, 989},
    {"GH200", 67, 989, 989},
    {"H100 NVL", 60, 835, 835},
    {"H100 PCIe", 51, 756, 756},
    {"H100", 67, 989, 989},
    {"A100", 19.5, 312, 312},
    {"A40", 37.4, 149.7, 149.7},
    {"A10", 31.2, 125, 125},
    {"L40S", 91.6, 362, 362},
    {"L4", 30.3, 121, 121},
    {"T4", 8.1, 65, 0},
    {"RTX 4090", 82.6, 165.2, 165.2},
    {"RTX 3090", 35.6, 71, 71},
});

bool Mentions(std::string_view text, std::string_view word) {
  const size_t at = text.find(word);
  if (at == std::string_view::npos) return false;
  const size_t end = at + word.size();
  return (at == 0 || text[at - 1] == ' ') &&
         (end == text.size() || text[end] == ' ' || text[end] == '-');
}

}  // namespace

std::string ProcessorName() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

double CorePeakFlops(c10::ScalarType dtype) {
  static const double kFloat = MeasureCore();
  switch (dtype) {
    case c10::ScalarType::Double:
      return kFloat / 2;
    case c10::ScalarType::Float:
      return kFloat;
    case c10::ScalarType::Half:
      return __builtin_cpu_supports("avx512fp16") ? 2 * kFloat : kFloat;
    case c10::ScalarType::BFloat16:
      if (__builtin_cpu_supports("amx-bf16")) return 16 * kFloat;
      return __builtin_cpu_supports("avx512bf16") ? 2 * kFloat : kFloat;
    default:
      return 0;
  }
}

double GpuPeakFlops(std::string_view name, c10::ScalarType dtype) {
  // These have a known name, and a fraction of the speed.
  if (Mentions(name, "MIG") || Mentions(name, "Laptop")) return 0;
  const auto* gpu =
      std::ranges::find_if(kGpus, [&](const Gpu& g) { return Mentions(name, g.name); });
  if (gpu == kGpus.end()) return 0;
  if (dtype == c10::ScalarType::Float) return gpu->fp32 * 1e12;
  if (dtype == c10::ScalarType::Half) return gpu->fp16 * 1e12;
  return dtype == c10::ScalarType::BFloat16 ? gpu->bf16 * 1e12 : 0;
}

}  // namespace lockstep
