#include "worker/kernels/ops.h"

#include "ATen/Context.h"
#include "ATen/ops/addmm.h"
#include "ATen/ops/linalg_vector_norm.h"
#include "ATen/ops/mm.h"
#include "ATen/ops/rms_norm.h"
#include "ATen/ops/silu.h"
#include "ATen/ops/silu_backward.h"
#include "worker/kernels/autograd.h"
#include "worker/kernels/cpu/matmul.h"
#include "worker/kernels/cpu/rows.h"
#include "worker/kernels/cpu/update.h"
#include "worker/kernels/cpu_tensors.h"

namespace lockstep {
namespace {

bool MultipliesOnCpu(const at::Tensor& a, const at::Tensor& b) {
  // With fewer rows, as when generating text, rearranging `b` costs more than it gains.
  constexpr int64_t kFewestRows = 4;
  return HasCpuKernels(a) && HasCpuKernels(b) && a.dim() == 2 && b.dim() == 2 &&
         a.size(1) == b.size(0) && a.size(0) >= kFewestRows && cpu::MultiplyIsPreferred();
}

void MultiplyOnCpu(const at::Tensor& c, at::Tensor a, at::Tensor b, bool accumulate) {
  const auto operand = [](at::Tensor& x) {
    if (x.stride(0) != 1 && x.stride(1) != 1) x = x.contiguous();
    return cpu::Strided{Floats(x), x.stride(0), x.size(1) == 1 ? 1 : x.stride(1)};
  };
  cpu::Multiply({a.size(0), b.size(1), a.size(1), operand(a), operand(b), Floats(c), c.stride(0),
                 accumulate});
}

bool NormalizesOnCpu(const at::Tensor& x, const at::Tensor& weight) {
  return HasCpuKernels(x) && HasCpuKernels(weight) && x.dim() == 2 && weight.numel() == x.size(1);
}

// Gives the normalized tensor, and with `with_sum` the sum after it.
Tensors NormalizeOnCpu(const at::Tensor& x, const at::Tensor& branch, const at::Tensor& weight,
                       double eps, bool with_sum) {
  const cpu::Size size = {x.size(0), x.size(1)};
  const at::Tensor input = Plain(x);
  const at::Tensor gain = Plain(weight);
  const at::Tensor sum = branch.defined() ? NewFloats(x.sizes()) : input;
  const at::Tensor scales = NewFloats({size.rows});
  Tensors outputs = {NewFloats(x.sizes())};
  cpu::RmsNormForward(size, Floats(input), Floats(Plain(branch)), Floats(gain),
                      static_cast<float>(eps), Floats(sum), Floats(scales), Floats(outputs[0]));
  if (with_sum) outputs.push_back(sum);
  Tensors inputs = {weight, x};
  if (branch.defined()) inputs.push_back(branch);
  return Differentiable(outputs, inputs, [=, count = inputs.size()](const Tensors& gradients) {
    Tensors results(count, NewFloats(sum.sizes()));
    results[0] = NewFloats(gain.sizes());
    cpu::RmsNormBackward(size, Floats(sum), Floats(scales), Floats(gain),
                         Floats(gradients[0].contiguous()),
                         with_sum ? Floats(gradients[1].contiguous()) : nullptr, Floats(results[1]),
                         Floats(results[0]));
    return results;
  });
}

at::Tensor SwiGluOnCpu(const at::Tensor& gate_up) {
  const cpu::Size size = {gate_up.size(0), gate_up.size(1) / 2};
  const at::Tensor input = Plain(gate_up);
  const at::Tensor y = NewFloats({size.rows, size.columns});
  cpu::SwiGluForward(size, Floats(input), Floats(y));
  return Differentiable(y, gate_up, [=](const at::Tensor& gradient) {
    at::Tensor result = NewFloats(input.sizes());
    cpu::SwiGluBackward(size, Floats(input), Floats(gradient.contiguous()), Floats(result));
    return result;
  });
}

}  // namespace

at::Tensor MatrixProduct(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias) {
  const c10::NoGradGuard no_grad;
  if (!MultipliesOnCpu(a, b)) return bias.defined() ? at::addmm(bias, a, b) : a.mm(b);
  at::Tensor c = NewFloats({a.size(0), b.size(1)});
  if (bias.defined()) c.copy_(bias);
  MultiplyOnCpu(c, a, b, /*accumulate=*/bias.defined());
  return c;
}

void AccumulateProduct(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b) {
  const at::ScalarType wide = sum.scalar_type();
  if (sum.is_cuda() && a.scalar_type() != wide) {
    sum.add_(at::mm(a, b, wide));  // Only cuBLAS multiplies 16-bit inputs into fp32.
    return;
  }
  const at::Tensor left = a.scalar_type() == wide ? a : a.to(wide);
  const at::Tensor right = b.scalar_type() == wide ? b : b.to(wide);
  if (MultipliesOnCpu(left, right) && sum.is_cpu() && sum.is_contiguous() &&
      sum.sizes().equals({a.size(0), b.size(1)})) {
    MultiplyOnCpu(sum, left, right, /*accumulate=*/true);
  } else {
    sum.addmm_(left, right);
  }
}

at::Tensor SumOfSquares(const at::Tensor& flat) {
  if (HasCpuKernels(flat)) {
    return flat.new_full({}, cpu::SumOfSquares(Floats(flat.contiguous()), flat.numel()),
                         at::kDouble);
  }
  // One long fp32 sum drifts by 1e-4, and converting everything to fp64 would copy it.
  constexpr int64_t kRow = 1024;
  const int64_t rows = flat.numel() / kRow;
  const at::Tensor norms =
      at::linalg_vector_norm(flat.narrow(0, 0, rows * kRow).view({rows, kRow}), 2, {1});
  return norms.to(at::kDouble).square().sum() +
         flat.slice(0, rows * kRow).to(at::kDouble).square().sum();
}

at::Tensor RmsNormalize(const at::Tensor& x, const at::Tensor& weight, double eps) {
  if (!NormalizesOnCpu(x, weight)) return at::rms_norm(x, {x.size(-1)}, weight, eps);
  return NormalizeOnCpu(x, {}, weight, eps, /*with_sum=*/false).front();
}

Residual AddAndRmsNormalize(const at::Tensor& x, const at::Tensor& branch, const at::Tensor& weight,
                            double eps) {
  if (NormalizesOnCpu(x, weight) &&
      (!branch.defined() || (HasCpuKernels(branch) && branch.sizes() == x.sizes()))) {
    const Tensors outputs = NormalizeOnCpu(x, branch, weight, eps, /*with_sum=*/true);
    return {outputs[1], outputs[0]};
  }
  const at::Tensor sum = branch.defined() ? x + branch : x;
  return {sum, RmsNormalize(sum, weight, eps)};
}

at::Tensor SwiGlu(const at::Tensor& gate_up) {
  if (HasCpuKernels(gate_up) && gate_up.dim() == 2 && gate_up.size(1) % 2 == 0)
    return SwiGluOnCpu(gate_up);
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
