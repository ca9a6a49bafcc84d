#include "worker/kernels/cpu/update.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "worker/kernels/cpu/parallel.h"
#include "worker/kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/cpu/update.cc"
#include "hwy/foreach_target.h"
#include "worker/kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

double SquaresOfRun(const float* x, int64_t count) {
  constexpr int64_t kPiece = 32 * kLanes;  // A long sum in fp32 drifts.
  double total = 0;
  for (int64_t start = 0; start < count; start += kPiece) {
    Vector sum = hn::Zero(kTag);
    ForEachVector(std::min(kPiece, count - start), [&](auto at) HWY_ATTR {
      const Vector value = at.Load(x + start);
      sum = hn::MulAdd(value, value, sum);
    });
    total += hn::ReduceSum(kTag, sum);
  }
  return total;
}

void UpdateRun(const AdamWStep& step, int64_t count, const float* gradients, float* weights,
               float* means, float* squares) {
  const Vector unscale = Splat(1 / step.divisor);
  const Vector decay = Splat(1 - step.learning_rate * step.weight_decay);
  const Vector new_mean = Splat(1 - step.beta1);
  const Vector old_square = Splat(step.beta2);
  const Vector new_square = Splat(1 - step.beta2);
  const Vector rate = Splat(step.learning_rate / (1 - std::pow(step.beta1, step.number)));
  const Vector unbias = Splat(1 / std::sqrt(1 - std::pow(step.beta2, step.number)));
  const Vector eps = Splat(step.eps);
  ForEachVector(count, [=](auto at) HWY_ATTR {
    const Vector gradient = hn::Mul(at.Load(gradients), unscale);
    const Vector before = at.Load(means);
    const Vector mean = hn::MulAdd(hn::Sub(gradient, before), new_mean, before);
    const Vector square =
        hn::MulAdd(hn::Mul(gradient, new_square), gradient, hn::Mul(at.Load(squares), old_square));
    const Vector direction = hn::Div(mean, hn::MulAdd(hn::Sqrt(square), unbias, eps));
    at.Store(mean, means);
    at.Store(square, squares);
    at.Store(hn::NegMulAdd(direction, rate, hn::Mul(at.Load(weights), decay)), weights);
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(SquaresOfRun);
HWY_EXPORT(UpdateRun);

double SumOfSquares(const float* x, int64_t count) {
  std::vector<double> sums(ThreadsFor(count, 1 << 15));
  ForEachRun(count, static_cast<int>(sums.size()), [&](int part, int64_t begin, int64_t end) {
    sums[part] = HWY_DYNAMIC_DISPATCH(SquaresOfRun)(x + begin, end - begin);
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

void AdamW(const AdamWStep& step, int64_t count, const float* gradients, float* weights,
           float* means, float* squares) {
  ForEachRun(count, ThreadsFor(count, 1 << 12), [&](int /*part*/, int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(UpdateRun)(step, end - begin, gradients + begin, weights + begin,
                                    means + begin, squares + begin);
  });
}

}  // namespace lockstep::cpu
#endif
