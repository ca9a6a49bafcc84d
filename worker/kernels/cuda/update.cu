// The optimizer's two passes: the gradient norm, and AdamW, which also writes the 16-bit weights.

#include <cmath>

#include "worker/kernels/cuda/device.h"

namespace lockstep::cuda {
namespace {

// A pack is summed in fp32, and the packs in fp64, since one long fp32 sum drifts by 1e-4.
__global__ void SumOfSquaresKernel(int64_t size, const float* x, double* parts) {
  double total = 0;
  ForShare(size, [&](int64_t i, int64_t left) {
    const Pack<float> pack = Load<float>(x, i, left);
    float sum = 0;
    ForPack([&](int k) { sum += pack[k] * pack[k]; });
    total += sum;
  });
  total = BlockSum(total);
  if (threadIdx.x == 0) Write(parts + blockIdx.x, total);
}

// Derived on the host, since most GPUs are slow in fp64.
struct Rates {
  float learning_rate, eps;
  float kept;  // Of a weight, by its decay.
  float beta1, beta2, rest1, rest2, log1, log2;
};

template <typename T>
__global__ void AdamWKernel(AdamWCall call, Rates rates) {
  if (Read(call.skip) == 1) return;
  const int64_t i = FlatIndex();
  const int64_t left = call.size - i;
  const Pack<float> gradient = Load<float>(call.gradients, i, left);
  Pack<float> mean = Load<float>(call.means, i, left);
  Pack<float> square = Load<float>(call.squares, i, left);
  Pack<float> weight = Load<float>(call.weights, i, left);
  const float step = Read(call.step);
  const float inverse = 1 / Read(call.divisor);
  const float rate = rates.learning_rate / -expm1f(step * rates.log1);
  const float correction = rsqrtf(-expm1f(step * rates.log2));

  mean = PackOf<float>(
      [&](int k) { return rates.beta1 * mean[k] + rates.rest1 * (gradient[k] * inverse); });
  square = PackOf<float>([&](int k) {
    return rates.beta2 * square[k] +
           rates.rest2 * (gradient[k] * inverse) * (gradient[k] * inverse);
  });
  weight = PackOf<float>([&](int k) {
    return weight[k] * rates.kept - rate * mean[k] / (sqrtf(square[k]) * correction + rates.eps);
  });
  Store(call.means, i, left, mean);
  Store(call.squares, i, left, square);
  Store(call.weights, i, left, weight);
  Store(call.rounded, i, call.rounded != nullptr ? left : 0,
        PackOf<T>([&](int k) { return weight[k]; }));
}

}  // namespace

int64_t ReductionParts(int64_t size) { return Least(DivideUp(size, kPack * kThreads), 1024); }

void SumOfSquares(int64_t size, const float* x, double* parts) {
  Launch(SumOfSquaresKernel, static_cast<unsigned>(ReductionParts(size)), kThreads, size, x, parts);
}

void AdamW(Dtype dtype, const AdamWCall& call) {
  const auto narrow = [](double x) { return static_cast<float>(x); };
  const Rates rates = {.learning_rate = narrow(call.learning_rate),
                       .eps = narrow(call.eps),
                       .kept = narrow(1 - call.learning_rate * call.weight_decay),
                       .beta1 = narrow(call.beta1),
                       .beta2 = narrow(call.beta2),
                       .rest1 = narrow(1 - call.beta1),
                       .rest2 = narrow(1 - call.beta2),
                       .log1 = narrow(std::log(call.beta1)),
                       .log2 = narrow(std::log(call.beta2))};
  WithType(dtype, [&](auto type) {
    Launch(AdamWKernel<decltype(type)>, FlatBlocks(call.size), kThreads, call, rates);
  });
}

}  // namespace lockstep::cuda
