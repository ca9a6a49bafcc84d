// Each CPU kernel in fp32 against a composition of libtorch's operations in fp64, with odd sizes,
// on every instruction set that this machine has, and with one thread and with three.

#include <cmath>
#include <limits>
#include <tuple>

#include "ATen/Parallel.h"
#include "ATen/ops/arange.h"
#include "ATen/ops/cat.h"
#include "ATen/ops/cross_entropy_loss.h"
#include "ATen/ops/full.h"
#include "gtest/gtest.h"
#include "tests/support/ranks.h"
#include "worker/kernels/adamw.h"
#include "worker/kernels/attention.h"
#include "worker/kernels/autograd.h"
#include "worker/kernels/cpu/matmul.h"
#include "worker/kernels/cpu/targets.h"
#include "worker/kernels/ops.h"
#include "worker/nn/cross_entropy.h"
// Highway must follow the choice of targets.
#include "hwy/targets.h"

namespace lockstep {
namespace {

constexpr double kTolerance = 1e-5;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

at::Tensor Floats(at::IntArrayRef shape, int seed) { return Noise(shape, seed).to(at::kFloat); }

::testing::AssertionResult Matches(const at::Tensor& actual, const at::Tensor& expected) {
  const double largest = expected.abs().max().item<double>();
  return IsClose(actual.to(at::kDouble), expected, kTolerance * std::max(largest, 1.0));
}

using Function = std::function<Tensors(const Tensors&)>;

// The outputs, followed by the gradients of the inputs.
Tensors RunBothWays(const Function& function, Tensors inputs, at::ScalarType dtype) {
  for (at::Tensor& input : inputs) input = input.to(dtype).clone().requires_grad_();
  Tensors results = function(inputs);
  Tensors seeds;
  for (const at::Tensor& output : results) {
    seeds.push_back(Floats(output.sizes(), 90 + static_cast<int>(seeds.size())).to(dtype));
  }
  Backpropagate(results, seeds);
  for (const at::Tensor& input : inputs) results.push_back(input.grad());
  return results;
}

void Compare(const Tensors& inputs, const Function& kernel, const Function& composition) {
  const Tensors actual = RunBothWays(kernel, inputs, at::kFloat);
  const Tensors again = RunBothWays(kernel, inputs, at::kFloat);
  const Tensors expected = RunBothWays(composition, inputs, at::kDouble);
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_TRUE(Matches(actual[i].detach(), expected[i].detach())) << "result " << i;
    EXPECT_TRUE(actual[i].equal(again[i])) << "result " << i << " does not repeat";
  }
}

class Kernels : public ::testing::TestWithParam<std::tuple<int64_t, int>> {
 protected:
  Kernels() {
    hwy::SetSupportedTargetsForTest(std::get<0>(GetParam()));
    at::set_num_threads(std::get<1>(GetParam()));
  }
  ~Kernels() override { hwy::SetSupportedTargetsForTest(0); }
};

INSTANTIATE_TEST_SUITE_P(
    Cpu, Kernels,
    ::testing::Combine(::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                       ::testing::Values(1, 3)),
    [](const auto& info) {
      return std::string(hwy::TargetName(std::get<0>(info.param))) + "_" +
             std::to_string(std::get<1>(info.param));
    });

// [rows, columns] in the middle of NaNs, which show if anything beyond it is used.
at::Tensor Framed(int64_t rows, int64_t columns, bool transposed, int seed) {
  if (transposed) return Framed(columns, rows, false, seed).t();
  return at::full({rows + 2, columns + 3}, kNan)
      .narrow(0, 1, rows)
      .narrow(1, 1, columns)
      .copy_(Floats({rows, columns}, seed));
}

TEST_P(Kernels, MultipliesInEveryLayout) {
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

TEST_P(Kernels, ProductsTakeAnyStridesABiasAndNothing) {
  const at::Tensor a = Floats({9, 14}, 1).slice(1, 0, 14, 2);
  const at::Tensor b = Floats({1, 1}, 2).expand({7, 5});
  const at::Tensor bias = Floats({5}, 3);
  const at::Tensor product = a.to(at::kDouble).mm(b.to(at::kDouble));
  EXPECT_TRUE(Matches(MatrixProduct(a, b, bias), product + bias));
  const at::Tensor sum = Floats({9, 5}, 4);
  const at::Tensor expected = product + sum;
  AccumulateProduct(sum, a, b);
  AccumulateProduct(sum, a.narrow(1, 0, 0), b.narrow(0, 0, 0));
  EXPECT_TRUE(Matches(sum, expected));
  EXPECT_THROW(MatrixProduct(a, a), c10::Error);
}

at::Tensor Normalized(const at::Tensor& x, const at::Tensor& weight) {
  return x / (x.square().mean(1, true) + 0.01).sqrt() * weight;
}

TEST_P(Kernels, RmsNormAloneAndWithTheResidual) {
  for (const auto& [rows, n] : {std::pair(1, 1), {3, 16}, {7, 37}, {101, 259}}) {
    const Tensors inputs = {Floats({rows, n}, 1), Floats({n}, 2), Floats({rows, n}, 3)};
    Compare(
        {inputs[0], inputs[1]},
        [](const Tensors& x) {
          const auto [sum, normalized] = AddAndRmsNormalize(x[0], {}, x[1], 0.01);
          return Tensors{RmsNormalize(x[0], x[1], 0.01), sum, normalized};
        },
        [](const Tensors& x) {
          return Tensors{Normalized(x[0], x[1]), x[0] * 1, Normalized(x[0], x[1])};
        });
    Compare(
        inputs,
        [](const Tensors& x) {
          const auto [sum, normalized] = AddAndRmsNormalize(x[0], x[2], x[1], 0.01);
          return Tensors{sum, normalized};
        },
        [](const Tensors& x) { return Tensors{x[0] + x[2], Normalized(x[0] + x[2], x[1])}; });
  }
}

TEST_P(Kernels, SwiGlu) {
  for (const auto& [rows, n, scale] : {std::tuple(1, 1, 1), {5, 37, 100}, {101, 259, 2}}) {
    Compare(
        {Floats({rows, 2 * n}, 1) * scale}, [](const Tensors& x) { return Tensors{SwiGlu(x[0])}; },
        [n](const Tensors& x) {
          const at::Tensor gate = x[0].narrow(1, 0, n);
          return Tensors{gate * gate.sigmoid() * x[0].narrow(1, n, n)};
        });
  }
}

TEST_P(Kernels, Rotation) {
  for (const int64_t head_dim : {2, 16, 38, 128}) {
    const auto split = [&](const Tensors& x) {
      const Heads heads =
          SplitHeads(x[0], 2, Rotation::ForPositions(19, head_dim, 100, at::kFloat));
      return Tensors{heads.query, heads.key, heads.value};
    };
    Compare({Floats({3, 19, 10, head_dim}, 1)}, split, [&](const Tensors& x) {
      const at::Tensor steps = at::arange(0, head_dim, 2, at::kDouble) / head_dim * -std::log(100);
      const at::Tensor angle =
          at::arange(19, at::kDouble).view({-1, 1, 1}) * steps.exp().repeat({2});
      const Tensors halves = x[0].chunk(2, 3);
      const at::Tensor turned =
          x[0] * angle.cos() + at::cat({-halves[1], halves[0]}, 3) * angle.sin();
      return Tensors{turned.narrow(2, 0, 6), turned.narrow(2, 6, 2), x[0].narrow(2, 8, 2)};
    });
  }
}

struct AttentionCase {
  int64_t batch, queries, keys, heads, kv_heads, head_dim;
  bool causal = true;
  int64_t document = 0;  // The length of each in the first sequence; one more in the next.
  double scale = 1;
};

void CompareAttention(const AttentionCase& c) {
  const at::Tensor key_position = at::arange(c.keys);
  const at::Tensor position = key_position.narrow(0, c.keys - c.queries, c.queries);
  at::Tensor hidden = key_position.gt(position.unsqueeze(1)).logical_and(at::full({}, c.causal));
  AttendOptions options = {.causal = c.causal};
  if (c.document > 0) {
    options.document_starts = position - position % (at::arange(c.batch).unsqueeze(1) + c.document);
    hidden = hidden.logical_or(key_position.lt(options.document_starts.unsqueeze(2))).unsqueeze(1);
  }
  const at::Tensor key = Floats({c.batch, c.keys, c.kv_heads, c.head_dim}, 2);
  Compare(
      {Floats({c.batch, c.queries, c.heads, c.head_dim}, 1) * c.scale, key, Floats(key.sizes(), 3)},
      [&](const Tensors& x) { return Tensors{Attend({x[0], x[1], x[2]}, options)}; },
      [&](const Tensors& x) {
        const auto by_head = [&](const at::Tensor& y) {
          return y.repeat_interleave(c.heads / y.size(2), 2).transpose(1, 2);
        };
        const at::Tensor scores =
            by_head(x[0]).matmul(by_head(x[1]).transpose(2, 3)) / std::sqrt(c.head_dim);
        return Tensors{scores.masked_fill(hidden, -1e30)
                           .softmax(3)
                           .matmul(by_head(x[2]))
                           .transpose(1, 2)
                           .reshape({c.batch * c.queries, -1})};
      });
}

TEST_P(Kernels, Attention) {
  for (int i = 0; const AttentionCase& c : {AttentionCase{1, 2, 2, 1, 1, 1},
                                            {2, 13, 13, 6, 2, 5},
                                            {1, 151, 151, 5, 1, 37},
                                            {2, 64, 64, 8, 2, 16},
                                            {1, 83, 83, 2, 2, 80},
                                            {2, 31, 170, 3, 1, 12},
                                            {2, 77, 77, 4, 2, 9, false},
                                            {3, 163, 163, 2, 1, 8, true, 90},
                                            {2, 50, 157, 3, 3, 8, true, 7},
                                            {1, 150, 150, 2, 2, 4, true, 0, 10}}) {
    SCOPED_TRACE(i++);
    CompareAttention(c);
  }
}

TEST_P(Kernels, CrossEntropy) {
  const std::unique_ptr<Communicator> solo = NewSoloCommunicator();
  for (const auto& [rows, n, scale] : {std::tuple(2, 1, 1), {9, 37, 1000}, {13, 2051, 3}}) {
    const at::Tensor targets =
        (at::arange(rows) * 611 % n).masked_fill(at::arange(rows) % 4 == 1, -100);
    Compare(
        {Floats({rows, n}, 1) * scale},
        [&, n = n](const Tensors& x) {
          return Tensors{VocabularyParallelCrossEntropy(*solo, x[0], targets, n)};
        },
        [&](const Tensors& x) {
          return Tensors{at::cross_entropy_loss(x[0], targets, {}, at::Reduction::None)};
        });
  }
}

TEST_P(Kernels, ANanIsNeverLost) {
  const at::Tensor x = Floats({4, 38}, 1);
  x[2][5] = kNan;
  const auto has_nan = [](const at::Tensor& y) { return y.isnan().any().item<bool>(); };
  EXPECT_TRUE(has_nan(SwiGlu(x)));
  EXPECT_TRUE(has_nan(SumOfSquares(x.flatten())));
  EXPECT_TRUE(
      has_nan(VocabularyParallelCrossEntropy(*NewSoloCommunicator(), x, at::arange(4), 38)));
  const at::Tensor clean = Floats({1, 4, 1, 38}, 2);
  EXPECT_TRUE(has_nan(Attend({clean, x.view_as(clean), clean}, {})));
}

TEST_P(Kernels, SumOfSquares) {
  for (const int64_t n : {1, 37, 1000003}) {
    const at::Tensor x = Floats({n}, 1);
    EXPECT_TRUE(IsClose(SumOfSquares(x), x.to(at::kDouble).square().sum(), 0, 1e-7));
  }
}

TEST_P(Kernels, AdamWFollowsItsFormulaWhereverABufferIsCut) {
  constexpr int64_t kCount = 20011;
  const Tensors start = {Floats({kCount}, 1), Floats({kCount}, 2), Floats({kCount}, 3),
                         Floats({kCount}, 4).square()};
  const auto updated = [&](at::IntArrayRef sizes, float skip) {
    Tensors state;
    for (const at::Tensor& tensor : start) state.push_back(tensor.clone());
    const auto cut = [&](int i) { return state[i].split_with_sizes(sizes); };
    UpdateWithAdamW(
        cut(0), cut(1), cut(2), cut(3),
        {0.1, 0.8, 0.9, 0.01, 0.3, at::full({}, 3.0F), at::full({}, 2.0F), at::full({}, skip)});
    return at::cat({state[0], state[2], state[3]});
  };
  const at::Tensor gradient = start[1].to(at::kDouble) / 2;
  const at::Tensor mean = 0.8 * start[2] + 0.2 * gradient;
  const at::Tensor square = 0.9 * start[3] + 0.1 * gradient.square();
  const at::Tensor weight =
      start[0] * (1 - 0.1 * 0.3) -
      0.1 * mean / (1 - std::pow(0.8, 3)) / ((square / (1 - std::pow(0.9, 3))).sqrt() + 0.01);
  EXPECT_TRUE(
      IsClose(updated({kCount}, 0).to(at::kDouble), at::cat({weight, mean, square}), 1e-6, 1e-6));
  EXPECT_TRUE(updated({5, 19, kCount - 24}, 0).equal(updated({kCount}, 0)));
  EXPECT_TRUE(updated({kCount}, 1).equal(at::cat({start[0], start[2], start[3]})));
}

}  // namespace
}  // namespace lockstep
