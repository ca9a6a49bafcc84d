#include "worker/kernels/ops.h"

#include "ATen/Context.h"
#include "ATen/ops/linalg_vector_norm.h"
#include "ATen/ops/mm.h"
#include "ATen/ops/mul.h"
#include "ATen/ops/rms_norm.h"
#include "ATen/ops/silu.h"
#include "ATen/ops/silu_backward.h"
#include "worker/kernels/autograd.h"

namespace lockstep {

void AccumulateProduct(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b) {
  const at::ScalarType wide = sum.scalar_type();
  if (sum.is_cuda() && a.scalar_type() != wide) {
    sum.add_(at::mm(a, b, wide));  // Only cuBLAS multiplies 16-bit inputs into fp32.
  } else {
    sum.addmm_(a.to(wide), b.to(wide));
  }
}

at::Tensor SumOfSquares(const at::Tensor& flat) {
  // One long fp32 sum drifts by 1e-4, and converting everything to fp64 would copy it.
  constexpr int64_t kRow = 1024;
  const int64_t rows = flat.numel() / kRow;
  const at::Tensor norms =
      at::linalg_vector_norm(flat.narrow(0, 0, rows * kRow).view({rows, kRow}), 2, {1});
  return norms.to(at::kDouble).square().sum() +
         flat.slice(0, rows * kRow).to(at::kDouble).square().sum();
}

at::Tensor RmsNormalize(const at::Tensor& x, const at::Tensor& weight, double eps) {
  const int64_t n = x.size(1);
  if (x.is_cuda() || x.scalar_type() != WideType(x.scalar_type())) {
    return at::rms_norm(x, {n}, weight, eps);
  }
  // Only CUDA's is fused. The composition that a CPU gets makes twice these passes over x.
  const at::Tensor gain = weight.detach();
  const at::Tensor scale = at::linalg_vector_norm(x.detach(), 2, {1}, /*keepdim=*/true);
  scale.square_().div_(n).add_(eps).rsqrt_();
  const at::Tensor unit = x.detach() * scale;
  const auto backward = [=](const Tensors& gradients) {
    at::Tensor scratch = gradients[0] * unit;
    const at::Tensor gain_gradient = scratch.sum(0);
    const at::Tensor along = scratch.mv(gain).div_(-n).unsqueeze(1);
    at::mul_out(scratch, gradients[0], gain).addcmul_(unit, along).mul_(scale);
    return Tensors{scratch, gain_gradient};
  };
  return Differentiable(Tensors{unit * gain}, {x, weight}, backward).front();
}

at::Tensor SwiGlu(const at::Tensor& gate_up) {
  const Tensors halves = gate_up.detach().chunk(2, 1);
  return Differentiable(at::silu(halves[0]).mul_(halves[1]), gate_up,
                        [gate = halves[0], up = halves[1]](const at::Tensor& gradient) {
                          const at::Tensor result =
                              gate.new_empty({gate.size(0), 2 * gate.size(1)});
                          Tensors into = result.chunk(2, 1);
                          at::silu_backward_out(into[0], gradient * up, gate);
                          at::silu_out(into[1], gate).mul_(gradient);
                          return result;
                        });
}

at::Tensor Dropout(const at::Tensor& x, double probability, uint64_t seed) {
  if (probability == 0) return x;
  at::Generator generator = at::globalContext().defaultGenerator(x.device()).clone();
  generator.set_current_seed(seed);
  const at::Tensor kept = x.new_empty(x.sizes(), at::kBool).bernoulli_(1 - probability, generator);
  const double scale = probability < 1 ? 1 / (1 - probability) : 0;
  return Differentiable((x.detach() * kept).mul_(scale), x,
                        [=](const at::Tensor& gradient) { return (gradient * kept).mul_(scale); });
}

}  // namespace lockstep
