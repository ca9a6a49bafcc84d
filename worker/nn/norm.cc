#include "worker/nn/norm.h"

namespace lockstep {

Norm Norm::RmsNorm(const BuildContext& build, const std::string& name, int64_t features,
                   double eps) {
  return {build.Replicated(name + ".weight", {features}, {.mean = 1}), eps};
}

Norm Norm::LayerNorm(const BuildContext& build, const std::string& name, int64_t features,
                     double eps) {
  Norm norm = RmsNorm(build, name, features, eps);
  norm.bias_ = &build.Replicated(name + ".bias", {features}, {});
  return norm;
}

NormWeights Norm::weights() const {
  if (bias_ == nullptr) return {weight_->value, {}, eps_, weight_->gradient};
  return {weight_->value, bias_->value, eps_, weight_->gradient, bias_->gradient};
}

at::Tensor Norm::operator()(Context& context, const at::Tensor& x) const {
  return OfSum(context, x, {});
}

at::Tensor Norm::OfSum(Context& /*context*/, const at::Tensor& x, const at::Tensor& branch) const {
  return Normalize(x, branch, weights());
}

Residual Norm::AfterSum(Context& /*context*/, const at::Tensor& x, const at::Tensor& branch) const {
  return AddAndNormalize(x, branch, weights());
}

}  // namespace lockstep
