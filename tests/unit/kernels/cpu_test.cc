// The CPU's table on every instruction set that this machine has, with one thread and with three,
// and the reference, which is what the stand-in accelerator uses.

#include <limits>
#include <tuple>

#include "ATen/Parallel.h"
#include "ATen/TensorOperators.h"
#include "ATen/ops/full.h"
#include "tests/support/ranks.h"
#include "tests/support/stand_in.h"
#include "tests/unit/kernels/fixture.h"
#include "worker/kernels/checks.h"
#include "worker/kernels/cpu/matmul.h"
#include "worker/kernels/cpu/targets.h"
// Highway must follow the choice of targets.
#include "hwy/targets.h"

namespace lockstep {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

at::Tensor Floats(at::IntArrayRef shape, int seed) { return Noise(shape, seed).to(at::kFloat); }

std::vector<KernelSetting> VectorSettings() {
  std::vector<KernelSetting> settings;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    for (const int threads : {1, 3}) {
      settings.push_back(
          {std::string(hwy::TargetName(target)) + "_" + std::to_string(threads), at::kFloat, [=] {
             hwy::SetSupportedTargetsForTest(target);
             at::set_num_threads(threads);
           }});
    }
  }
  return settings;
}

class Vectors : public Tables {};

INSTANTIATE_TEST_SUITE_P(, Vectors, ::testing::ValuesIn(VectorSettings()), NameOfSetting);

// [rows, columns] in the middle of NaNs, which show if anything beyond it is used.
at::Tensor Framed(int64_t rows, int64_t columns, bool transposed, int seed) {
  if (transposed) return Framed(columns, rows, false, seed).t();
  return at::full({rows + 2, columns + 3}, kNan)
      .narrow(0, 1, rows)
      .narrow(1, 1, columns)
      .copy_(Floats({rows, columns}, seed));
}

TEST_P(Vectors, MultipliesInEveryLayout) {
  for (const auto& [m, n, k] : {std::tuple(1, 1, 1),
                                {8, 16, 2},
                                {23, 49, 17},
                                {5, 131, 530},
                                {271, 67, 259},
                                {64, 576, 64},
                                {601, 33, 95},
                                {13, 1021, 1021},
                                {50, 144, 2045}}) {
    for (int variant = 0; variant < 8; ++variant) {
      SCOPED_TRACE(::testing::Message() << m << " " << n << " " << k << ", " << variant);
      const at::Tensor a = Framed(m, k, variant & 1, 1);
      const at::Tensor b = Framed(k, n, variant & 2, 2);
      const at::Tensor c = Framed(m, n, false, 3);
      const bool accumulate = variant & 4;
      const at::Tensor expected =
          a.to(at::kDouble).mm(b.to(at::kDouble)) + c * (accumulate ? 1 : 0);
      const at::Tensor frame = c.as_strided({(m + 2) * (n + 3)}, {1}, 0).nan_to_num_(7);
      if (!accumulate) c.fill_(kNan);
      cpu::Multiply({m,
                     n,
                     k,
                     {a.data_ptr<float>(), a.stride(0), a.stride(1)},
                     {b.data_ptr<float>(), b.stride(0), b.stride(1)},
                     c.data_ptr<float>(),
                     c.stride(0),
                     accumulate});
      EXPECT_TRUE(Matches(c, expected));
      c.fill_(7);
      EXPECT_TRUE(frame.eq(7).all().item<bool>());
    }
  }
}

TEST_P(Vectors, PassTheWorkersOwnChecks) {
  for (const KernelVerdict& verdict :
       CheckKernels({c10::kCPU, CpuKernels()}, "cpu", c10::kCPU).verdicts) {
    EXPECT_EQ(verdict.problem, "") << verdict.name;
  }
}

}  // namespace

std::vector<KernelSetting> KernelSettings() {
  const auto usual = [] {
    hwy::SetSupportedTargetsForTest(0);
    at::set_num_threads(1);
  };
  std::vector<KernelSetting> settings = VectorSettings();
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf, at::kFloat}) {
    if (dtype != at::kFloat) settings.push_back({"Cpu", dtype, usual});
    settings.push_back({"Reference", at::TensorOptions(StandInDevice(0)).dtype(dtype), usual});
  }
  return settings;
}

}  // namespace lockstep
