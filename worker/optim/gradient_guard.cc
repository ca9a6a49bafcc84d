#include "worker/optim/gradient_guard.h"

#include <algorithm>

#include "ATen/TensorOperators.h"
#include "ATen/ops/full.h"

namespace lockstep {
namespace {

// Far beyond any useful scale, and far from overflowing the fp32 gradients' squares.
constexpr double kMaxLossScale = 0x1p40;

}  // namespace

GradientGuard::GradientGuard(c10::Device device, double max_norm,
                             const std::optional<LossScale>& dynamic)
    : max_norm_(max_norm),
      dynamic_(dynamic),
      scale_(at::full({}, dynamic ? dynamic->initial : 1.0,
                      at::TensorOptions(device).dtype(at::kDouble))),
      good_(scale_.new_zeros({})),
      skipped_(scale_.new_zeros({})),
      hopeless_(scale_.new_zeros({})) {}

GradientGuard::Verdict GradientGuard::Judge(const at::Tensor& squared_norm) {
  const at::Tensor norm = squared_norm.sqrt() / scale_;
  const at::Tensor finite = norm.isfinite();
  const at::Tensor skip = finite.logical_not();
  // The 1e-6 is that of PyTorch's clip_grad_norm_.
  const at::Tensor divisor =
      max_norm_ > 0 ? scale_ * ((norm + 1e-6) / max_norm_).clamp_min(1) : scale_;
  Verdict verdict = {norm, divisor.to(at::kFloat), skip.to(at::kFloat)};

  skipped_.add_(skip);
  hopeless_.add_(1).mul_(dynamic_ ? skip.logical_and(scale_.le(dynamic_->minimum)) : skip);
  if (dynamic_) {
    const at::Tensor grow = good_.add_(1).mul_(finite).ge(dynamic_->growth_interval);
    good_.masked_fill_(grow, 0);
    scale_.mul_(scale_.new_ones({}).masked_fill_(grow, 2).masked_fill_(skip, 0.5))
        .clamp_(dynamic_->minimum, std::max(kMaxLossScale, dynamic_->initial));
  }
  return verdict;
}

std::map<std::string, at::Tensor> GradientGuard::state() const {
  std::map<std::string, at::Tensor> state = {{"skipped_steps", skipped_},
                                             {"hopeless_steps", hopeless_}};
  if (dynamic_) state.insert({{"loss_scale", scale_}, {"steps_at_loss_scale", good_}});
  return state;
}

}  // namespace lockstep
