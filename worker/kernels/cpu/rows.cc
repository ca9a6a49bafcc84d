#include "worker/kernels/cpu/rows.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "worker/kernels/cpu/parallel.h"
#include "worker/kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/kernels/cpu/rows.cc"
#include "hwy/foreach_target.h"
#include "worker/kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

int Threads(Size size) { return ThreadsFor(size.rows * size.columns, 1 << 13); }

template <typename Body>
void ForEachRow(Size size, const Body& body) {
  ForEachRun(size.rows, Threads(size), [&](int /*part*/, int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t row = begin; row < end; ++row) body(row, row * size.columns);
  });
}

void RmsNormForward(Size size, const float* x, const float* branch, const float* weight, float eps,
                    float* sum, float* scales, float* y) {
  const int64_t n = size.columns;
  ForEachRow(size, [=](int64_t row, int64_t start) HWY_ATTR {
    Vector squares = hn::Zero(kTag);
    ForEachVector(n, [=, &squares](auto at) HWY_ATTR {
      Vector value = at.Load(x + start);
      if (branch != nullptr) {
        value = hn::Add(value, at.Load(branch + start));
        at.Store(value, sum + start);
      }
      squares = hn::MulAdd(value, value, squares);
    });
    scales[row] = 1 / std::sqrt(hn::ReduceSum(kTag, squares) / n + eps);
    const Vector scale = Splat(scales[row]);
    const float* const input = (branch != nullptr ? sum : x) + start;
    ForEachVector(n, [=](auto at) HWY_ATTR {
      at.Store(hn::Mul(hn::Mul(at.Load(input), scale), at.Load(weight)), y + start);
    });
  });
}

void RmsNormBackward(Size size, const float* sum, const float* scales, const float* weight,
                     const float* y_gradient, const float* passing, float* sum_gradient,
                     float* weight_gradient) {
  const int64_t n = size.columns;
  const int parts = Threads(size);
  const int64_t stride = hwy::RoundUpTo(n, 32);  // No two threads write to one cache line.
  const Scratch partial(parts * stride);
  ForEachRun(size.rows, parts, [=, &partial](int part, int64_t begin, int64_t end) HWY_ATTR {
    float* const own = partial.data() + part * stride;
    std::fill_n(own, n, 0);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t start = row * n;
      const Vector scale = Splat(scales[row]);
      Vector along = hn::Zero(kTag);
      ForEachVector(n, [=, &along](auto at) HWY_ATTR {
        at.Prefetch(sum + start + 2 * n);
        const Vector term =
            hn::Mul(at.Load(y_gradient + start), hn::Mul(at.Load(sum + start), scale));
        at.Store(hn::Add(at.Load(own), term), own);
        along = hn::MulAdd(term, at.Load(weight), along);
      });
      const Vector back = Splat(hn::ReduceSum(kTag, along) / n * scales[row]);
      ForEachVector(n, [=](auto at) HWY_ATTR {
        const Vector across = hn::NegMulAdd(at.Load(sum + start), back,
                                            hn::Mul(at.Load(y_gradient + start), at.Load(weight)));
        const Vector other = passing != nullptr ? at.Load(passing + start) : hn::Zero(kTag);
        at.Store(hn::MulAdd(across, scale, other), sum_gradient + start);
      });
    }
  });
  ForEachVector(n, [&](auto at) HWY_ATTR {
    Vector total = hn::Zero(kTag);
    for (int part = 0; part < parts; ++part) {
      total = hn::Add(total, at.Load(partial.data() + part * stride));
    }
    at.Store(total, weight_gradient);
  });
}

HWY_INLINE Vector Sigmoid(Vector x) {
  const Vector small = Exp(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfNegativeThenElse(x, small, Splat(1)), hn::Add(small, Splat(1)));
}

void SwiGluForward(Size size, const float* gate_up, float* y) {
  ForEachRow(size, [=](int64_t /*row*/, int64_t start) HWY_ATTR {
    const float* const gates = gate_up + 2 * start;
    ForEachVector(size.columns, [=](auto at) HWY_ATTR {
      const Vector gate = at.Load(gates);
      at.Store(hn::Mul(hn::Mul(gate, Sigmoid(gate)), at.Load(gates + size.columns)), y + start);
    });
  });
}

void SwiGluBackward(Size size, const float* gate_up, const float* y_gradient, float* gradient) {
  const int64_t n = size.columns;
  ForEachRow(size, [=](int64_t /*row*/, int64_t start) HWY_ATTR {
    ForEachVector(n, [=](auto at) HWY_ATTR {
      // What the forward pass kept has left the cache, and rows are too short for the processor to
      // notice the pattern in time.
      const int64_t next = 2 * (start + n);
      at.Prefetch(gate_up + next);
      at.Prefetch(gate_up + next + n);
      at.Prefetch(gradient + next);
      at.Prefetch(gradient + next + n);
      const Vector gate = at.Load(gate_up + 2 * start);
      const Vector up = at.Load(gate_up + 2 * start + n);
      const Vector sigmoid = Sigmoid(gate);
      const Vector passed = hn::Mul(at.Load(y_gradient + start), sigmoid);
      const Vector slope = hn::MulAdd(gate, hn::Sub(Splat(1), sigmoid), Splat(1));
      at.Store(hn::Mul(hn::Mul(passed, slope), up), gradient + 2 * start);
      at.Store(hn::Mul(passed, gate), gradient + 2 * start + n);
    });
  });
}

void Rotate(const Turn& turn, const HeadArray& from, const HeadArray& to) {
  const int64_t half = turn.head_dim / 2;
  const Size size = {turn.batch * turn.length, turn.heads * turn.head_dim};
  ForEachRow(size, [=](int64_t row, int64_t /*start*/) HWY_ATTR {
    const int64_t position = row % turn.length;
    const float* const x = from.Row(row / turn.length, position, 0);
    float* const y = to.Row(row / turn.length, position, 0);
    if (turn.cos == nullptr) {
      for (int64_t head = 0; head < turn.heads; ++head) {
        ForEachVector(turn.head_dim, [=](auto at) HWY_ATTR {
          at.Store(at.Load(x + head * from.head_stride), y + head * to.head_stride);
        });
      }
      return;
    }
    ForEachVector(half, [=](auto at) HWY_ATTR {
      const Vector cos = at.Load(turn.cos + position * half);
      const Vector sin = hn::Mul(at.Load(turn.sin + position * half), Splat(turn.sign));
      for (int64_t head = 0; head < turn.heads; ++head) {
        const Vector first = at.Load(x + head * from.head_stride);
        const Vector second = at.Load(x + head * from.head_stride + half);
        at.Store(hn::NegMulAdd(second, sin, hn::Mul(first, cos)), y + head * to.head_stride);
        at.Store(hn::MulAdd(first, sin, hn::Mul(second, cos)), y + head * to.head_stride + half);
      }
    });
  });
}

void SoftmaxSums(Size size, const float* logits, float* maxima, float* sums) {
  constexpr float kNothing = -std::numeric_limits<float>::infinity();
  constexpr int64_t kRun = 1024;  // Longer sums in fp32 would lose a large vocabulary's tail.
  ForEachRow(size, [=](int64_t row, int64_t start) HWY_ATTR {
    Vector most = Splat(kNothing);
    ForEachVector(size.columns, [&](auto at) HWY_ATTR {
      most = hn::Max(most, at.Load(logits + start, kNothing));
    });
    most = hn::MaxOfLanes(kTag, most);
    double total = 0;
    for (int64_t run = 0; run < size.columns; run += kRun) {
      Vector sum = hn::Zero(kTag);
      ForEachVector(std::min(kRun, size.columns - run), [&](auto at) HWY_ATTR {
        sum = hn::Add(sum, Exp(hn::Sub(at.Load(logits + start + run, kNothing), most)));
      });
      total += hn::ReduceSum(kTag, sum);
    }
    maxima[row] = hn::GetLane(most);
    sums[row] = static_cast<float>(total);
  });
}

void ScaledExponentials(Size size, const float* logits, const float* maxima, const float* factors,
                        float* y) {
  ForEachRow(size, [=](int64_t row, int64_t start) HWY_ATTR {
    const Vector most = Splat(maxima[row]);
    const Vector factor = Splat(factors[row]);
    ForEachVector(size.columns, [=](auto at) HWY_ATTR {
      at.Store(hn::Mul(Exp(hn::Sub(at.Load(logits + start), most)), factor), y + start);
    });
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(RmsNormForward);
HWY_EXPORT(RmsNormBackward);
HWY_EXPORT(SwiGluForward);
HWY_EXPORT(SwiGluBackward);
HWY_EXPORT(Rotate);
HWY_EXPORT(SoftmaxSums);
HWY_EXPORT(ScaledExponentials);

void RmsNormForward(Size size, const float* x, const float* branch, const float* weight, float eps,
                    float* sum, float* scales, float* y) {
  HWY_DYNAMIC_DISPATCH(RmsNormForward)(size, x, branch, weight, eps, sum, scales, y);
}

void RmsNormBackward(Size size, const float* sum, const float* scales, const float* weight,
                     const float* y_gradient, const float* passing, float* sum_gradient,
                     float* weight_gradient) {
  HWY_DYNAMIC_DISPATCH(RmsNormBackward)(size, sum, scales, weight, y_gradient, passing,
                                        sum_gradient, weight_gradient);
}

void SwiGluForward(Size size, const float* gate_up, float* y) {
  HWY_DYNAMIC_DISPATCH(SwiGluForward)(size, gate_up, y);
}

void SwiGluBackward(Size size, const float* gate_up, const float* y_gradient, float* gradient) {
  HWY_DYNAMIC_DISPATCH(SwiGluBackward)(size, gate_up, y_gradient, gradient);
}

void Rotate(const Turn& turn, const HeadArray& from, const HeadArray& to) {
  HWY_DYNAMIC_DISPATCH(Rotate)(turn, from, to);
}

void SoftmaxSums(Size size, const float* logits, float* maxima, float* sums) {
  HWY_DYNAMIC_DISPATCH(SoftmaxSums)(size, logits, maxima, sums);
}

void ScaledExponentials(Size size, const float* logits, const float* maxima, const float* factors,
                        float* y) {
  HWY_DYNAMIC_DISPATCH(ScaledExponentials)(size, logits, maxima, factors, y);
}

}  // namespace lockstep::cpu
#endif
