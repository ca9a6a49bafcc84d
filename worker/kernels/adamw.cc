#include "worker/kernels/adamw.h"

#include <vector>

#include "ATen/ops/_fused_adamw.h"
#include "worker/kernels/cpu/update.h"
#include "worker/kernels/ops.h"

namespace lockstep {

void UpdateWithAdamW(at::TensorList weights, at::TensorList gradients, at::TensorList means,
                     at::TensorList squares, const AdamWUpdate& update) {
  if (weights.empty()) return;
  if (!HasCpuKernels(weights[0])) {
    at::_fused_adamw_(weights, gradients, means, squares, /*max_exp_avg_sqs=*/{},
                      std::vector(weights.size(), update.step), update.learning_rate, update.beta1,
                      update.beta2, update.weight_decay, update.eps, /*amsgrad=*/false,
                      /*maximize=*/false, update.divisor, update.skip);
    return;
  }
  // libtorch's kernel also writes the divided gradients back, which costs a pass over memory.
  if (*update.skip.data_ptr<float>() == 1) return;
  const cpu::AdamWStep step = {update.learning_rate,
                               update.beta1,
                               update.beta2,
                               update.eps,
                               update.weight_decay,
                               *update.step.data_ptr<float>(),
                               *update.divisor.data_ptr<float>()};
  for (size_t i = 0; i < weights.size(); ++i) {
    cpu::AdamW(step, weights[i].numel(), gradients[i].data_ptr<float>(),
               weights[i].data_ptr<float>(), means[i].data_ptr<float>(),
               squares[i].data_ptr<float>());
  }
}

}  // namespace lockstep
