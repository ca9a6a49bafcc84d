#include "worker/nn/norm.h"

#include "ATen/ops/layer_norm.h"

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

at::Tensor Norm::operator()(Context& /*context*/, const at::Tensor& x) const {
  if (bias_ == nullptr) return RmsNormalize(x, Track(*weight_), eps_);
  return at::layer_norm(x, {x.size(-1)}, Track(*weight_), Track(*bias_), eps_);
}

Residual Norm::AfterSum(Context& context, const at::Tensor& x, const at::Tensor& branch) const {
  if (bias_ == nullptr) return AddAndRmsNormalize(x, branch, Track(*weight_), eps_);
  const at::Tensor sum = branch.defined() ? x + branch : x;
  return {sum, (*this)(context, sum)};
}

}  // namespace lockstep
