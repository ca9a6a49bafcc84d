// Rotary position embedding. A thread has both elements of its pairs, so it can work in place. On
// the way back, the same pass joins attention's three gradients for the product that follows.

#include "worker/kernels/cuda/device.h"

namespace lockstep::cuda {
namespace {

// A block takes a token.
template <typename T>
__global__ void RotateKernel(RotateCall call) {
  const int64_t sample = blockIdx.x / static_cast<unsigned>(call.length);
  const int64_t position = blockIdx.x % static_cast<unsigned>(call.length);
  const int64_t half = DivideUp(call.head_dim, 2);  // It can be odd if nothing turns.
  const auto packs = static_cast<unsigned>(DivideUp(half, kPack));
  const int64_t turning = call.query.heads + call.key.heads;

  for (unsigned i = threadIdx.x; i < packs * (turning + call.value.heads); i += blockDim.x) {
    const int64_t head = i / packs;
    const int64_t column = i % packs * kPack;
    const int64_t left = half - column;
    const int64_t right = call.head_dim - half - column;
    const auto offset = [&](const HeadArray& x, int64_t index) {
      return sample * x.batch_stride + position * x.position_stride + index * x.head_stride +
             column;
    };
    const bool is_query = head < call.query.heads;
    const void* from = is_query         ? call.query.data
                       : head < turning ? call.key.data
                                        : call.value.data;
    const int64_t at = is_query         ? offset(call.query, head)
                       : head < turning ? offset(call.key, head - call.query.heads)
                                        : offset(call.value, head - turning);
    Pack<T> first = Load<T>(from, at, left);
    Pack<T> second = Load<T>(from, at + half, right);
    if (call.cos != nullptr && head < turning) {
      const Pack<T> cos = Load<T>(call.cos, position * half + column, left);
      const Pack<T> sin = Load<T>(call.sin, position * half + column, left);
      const Pack<T> x = first;
      first = PackOf<T>([&](int k) { return x[k] * cos[k] - second[k] * sin[k] * call.sign; });
      second = PackOf<T>([&](int k) { return second[k] * cos[k] + x[k] * sin[k] * call.sign; });
    }
    Store(call.to.data, offset(call.to, head), left, first);
    Store(call.to.data, offset(call.to, head) + half, right, second);
  }
}

}  // namespace

void Rotate(Dtype dtype, const RotateCall& call) {
  const int64_t heads = call.query.heads + call.key.heads + call.value.heads;
  WithType(dtype, [&](auto type) {
    Launch(RotateKernel<decltype(type)>, static_cast<unsigned>(call.batch * call.length),
           ThreadsFor(heads * DivideUp(call.head_dim, 2 * kPack) * kPack, kThreads), call);
  });
}

}  // namespace lockstep::cuda
