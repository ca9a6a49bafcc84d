#include "worker/kernels/autograd.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "c10/core/AutogradState.h"
#include "torch/csrc/autograd/autograd.h"
#include "torch/csrc/autograd/function.h"

namespace lockstep {
namespace {

namespace autograd = ::torch::autograd;

class HandWritten final : public autograd::Node {
 public:
  explicit HandWritten(BackwardFunction backward) : backward_(std::move(backward)) {}

 private:
  Tensors apply(Tensors&& gradients) override {
    TORCH_CHECK(backward_, "this backward pass has already run");
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (!gradients[i].defined()) gradients[i] = input_metadata(i).zeros_like();
    }
    return std::exchange(backward_, nullptr)(gradients);
  }

  BackwardFunction backward_;
};

// Without it each backward pass would wake the device's own thread, and then wait for it.
class OnThisThread {
 public:
  OnThisThread() { state_.set_multithreading_enabled(false); }
  ~OnThisThread() { state_.set_multithreading_enabled(before_); }

 private:
  c10::AutogradState& state_ = c10::AutogradState::get_tls_state();
  bool before_ = state_.get_multithreading_enabled();
};

class GradientHook final : public autograd::PostAccumulateGradHook {
 public:
  explicit GradientHook(std::function<void()> hook) : hook_(std::move(hook)) {}

  void operator()(const at::Tensor& /*leaf*/) override { hook_(); }

 private:
  std::function<void()> hook_;
};

}  // namespace

Tensors Differentiable(Tensors outputs, const Tensors& inputs, BackwardFunction backward,
                       bool has_parameters) {
  const bool needed = has_parameters || std::ranges::any_of(inputs, [](const at::Tensor& input) {
                        return input.defined() && input.requires_grad();
                      });
  if (!needed || !c10::GradMode::is_enabled()) return outputs;
  const std::shared_ptr<HandWritten> node(new HandWritten(std::move(backward)),
                                          autograd::deleteNode);
  node->set_next_edges(autograd::collect_next_edges(inputs));
  for (at::Tensor& output : outputs) {
    // An alias, so that a backward pass that captured the output does not own itself.
    output = output.variable_data();
    autograd::create_gradient_edge(output, node);
  }
  return outputs;
}

at::Tensor Differentiable(const at::Tensor& output, const at::Tensor& input,
                          std::function<at::Tensor(const at::Tensor& gradient)> backward,
                          bool has_parameters) {
  return Differentiable(
             Tensors{output}, Tensors{input},
             [backward = std::move(backward)](const Tensors& gradients) {
               return Tensors{backward(gradients[0])};
             },
             has_parameters)
      .front();
}

void Backpropagate(const Tensors& roots, const Tensors& gradients) {
  if (roots.empty()) return;
  const OnThisThread here;
  autograd::backward(roots, gradients);
}

Tensors Gradients(const at::Tensor& root, const at::Tensor& gradient, const Tensors& leaves) {
  // A graph of one node, which is the usual one, needs no engine. But the node would skip leaves
  // that are not on the list of an enclosing pass, if that has one.
  const auto* wanted = autograd::get_current_graph_task_exec_info();
  autograd::Node& node = *root.grad_fn();
  const auto leads_to = [](const autograd::Edge& edge, const at::Tensor& leaf) {
    return edge.function == autograd::impl::try_get_grad_accumulator(leaf);
  };
  if ((wanted == nullptr || wanted->empty()) && node.num_inputs() == 1 &&
      std::ranges::equal(node.next_edges(), leaves, leads_to)) {
    const c10::NoGradGuard no_grad;
    return node({gradient});
  }
  const OnThisThread here;
  return autograd::grad({root}, leaves, {gradient});
}

void SetGradientHook(const at::Tensor& leaf, std::function<void()> hook) {
  autograd::impl::set_post_acc_grad_hooks(
      leaf, hook ? std::make_unique<GradientHook>(std::move(hook)) : nullptr);
}

}  // namespace lockstep
