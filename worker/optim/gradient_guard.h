// Decides on the device what becomes of a step's gradients: how they are unscaled and clipped, and
// whether they are skipped. Ranks that give it the same norm decide the same.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "ATen/core/Tensor.h"

namespace lockstep {

class GradientGuard {
 public:
  struct LossScale {
    double initial = 65536;
    double minimum = 1;
    int growth_interval = 2000;
  };

  struct Verdict {
    at::Tensor norm;  // fp64: unscaled, and before clipping.
    // For Optimizer::Step.
    at::Tensor divisor;
    at::Tensor skip;
  };

  // A `max_norm` of zero does not clip. Without `dynamic` the loss scale stays one.
  GradientGuard(c10::Device device, double max_norm, const std::optional<LossScale>& dynamic);

  // Takes the squared norm of the scaled gradients, and moves on to the next step's scale.
  Verdict Judge(const at::Tensor& squared_norm);

  // These are fp64 scalars on the device, changed in place.
  const at::Tensor& loss_scale() const { return scale_; }
  const at::Tensor& skipped_steps() const { return skipped_; }
  // Steps skipped in a row for which a smaller scale is no remedy.
  const at::Tensor& hopeless_steps() const { return hopeless_; }
  // All that a checkpoint needs, by name.
  std::map<std::string, at::Tensor> state() const;

 private:
  double max_norm_;
  std::optional<LossScale> dynamic_;
  at::Tensor scale_;
  at::Tensor good_;  // Steps since the scale last changed.
  at::Tensor skipped_;
  at::Tensor hopeless_;
};

}  // namespace lockstep
