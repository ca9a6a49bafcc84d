#include "worker/kernels/attention.h"

#include <cmath>
#include <limits>
#include <mutex>

#include "ATen/Context.h"
#include "ATen/ops/arange.h"
#include "ATen/ops/mul.h"
#include "ATen/ops/scaled_dot_product_attention.h"
#include "ATen/ops/tensor.h"
#include "worker/kernels/autograd.h"
#include "worker/kernels/cpu_attention.h"
#include "worker/kernels/ops.h"

namespace lockstep {
namespace {

// Element i pairs with i + head_dim / 2. A sign of -1 rotates back, which is the gradient.
void Rotate(const at::Tensor& to, const at::Tensor& from, const Rotation& rotation, int sign) {
  if (RotateOnCpu(to, from, rotation, sign)) return;
  if (!rotation.cos.defined()) {
    to.copy_(from);
    return;
  }
  const Tensors x = from.chunk(2, -1);
  Tensors y = to.chunk(2, -1);
  at::mul_out(y[0], x[0], rotation.cos).addcmul_(x[1], rotation.sin, -sign);
  at::mul_out(y[1], x[1], rotation.cos).addcmul_(x[0], rotation.sin, sign);
}

at::Tensor CausalMask(const at::Tensor& like, int64_t queries, int64_t keys) {
  return like.new_full({queries, keys}, -std::numeric_limits<double>::infinity())
      .triu_(keys - queries + 1);
}

// starts: [batch, queries] -> [batch, 1, queries, keys]
at::Tensor DocumentMask(const at::Tensor& like, const at::Tensor& starts, int64_t keys) {
  const int64_t queries = starts.size(1);
  const at::Tensor position = at::arange(keys, starts.options());
  const at::Tensor hidden = position.lt(starts.unsqueeze(2));
  hidden.slice(2, keys - queries).logical_or_(starts.unsqueeze(1).gt(starts.unsqueeze(2)));
  return like.new_zeros(hidden.sizes())
      .masked_fill_(hidden, -std::numeric_limits<double>::infinity())
      .unsqueeze(1);
}

// A CPU has no fused attention with dropout, and its fallback draws from the process's generator.
at::Tensor AttendUnfused(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const at::Tensor& mask, const AttendOptions& options) {
  const double scale = 1 / std::sqrt(static_cast<double>(query.size(-1)));
  at::Tensor scores = (query * scale).matmul(key.transpose(-1, -2));
  if (mask.defined()) scores = scores + mask;
  return Dropout(scores.softmax(-1), options.dropout, options.seed).matmul(value);
}

}  // namespace

std::vector<double> RotaryFrequencies(int64_t head_dim, double theta) {
  std::vector<double> frequencies;
  for (int64_t i = 0; i < head_dim; i += 2) {
    frequencies.push_back(std::pow(theta, -static_cast<double>(i) / static_cast<double>(head_dim)));
  }
  return frequencies;
}

Rotation Rotation::ForPositions(int64_t positions, const std::vector<double>& frequencies,
                                const at::TensorOptions& options) {
  const at::TensorOptions exact = options.dtype(at::kDouble);
  const at::Tensor steps = at::tensor(frequencies, at::kDouble).to(exact);
  const at::Tensor angles = at::arange(positions, exact).outer(steps).unsqueeze(1);
  return {angles.cos().to(options), angles.sin().to(options)};
}

Rotation Rotation::ForPositions(int64_t positions, int64_t head_dim, double theta,
                                const at::TensorOptions& options) {
  return ForPositions(positions, RotaryFrequencies(head_dim, theta), options);
}

Heads SplitHeads(const at::Tensor& qkv, int64_t kv_heads, const Rotation& rotation) {
  const std::vector<int64_t> shape = qkv.sizes().vec();
  const int64_t heads = shape[2] - 2 * kv_heads;
  const at::Tensor input = qkv.detach();
  const at::Tensor copy = input.new_empty(shape);
  Rotate(copy.narrow(2, 0, heads + kv_heads), input.narrow(2, 0, heads + kv_heads), rotation, 1);
  Rotate(copy.slice(2, heads + kv_heads), input.slice(2, heads + kv_heads), {}, 1);

  const Tensors parts = Differentiable(
      copy.split_with_sizes({heads, kv_heads, kv_heads}, 2), {qkv}, [=](const Tensors& gradients) {
        const at::Tensor result = gradients[0].new_empty(shape);
        const Tensors into = result.split_with_sizes({heads, kv_heads, kv_heads}, 2);
        Rotate(into[0], gradients[0], rotation, -1);
        Rotate(into[1], gradients[1], rotation, -1);
        Rotate(into[2], gradients[2], {}, -1);
        return Tensors{result};
      });
  return {parts[0], parts[1], parts[2]};
}

at::Tensor Attend(const Heads& heads, const AttendOptions& options) {
  if (CanAttendOnCpu(heads, options)) return AttendOnCpu(heads, options);
  const at::Tensor query = heads.query.transpose(1, 2);
  at::Tensor key = heads.key.transpose(1, 2);
  at::Tensor value = heads.value.transpose(1, 2);
  const bool fused = options.dropout == 0 || query.is_cuda();

  // The fused kernels' own causal mask needs a square, and combines with no other.
  at::Tensor mask = options.mask.defined() ? options.mask.to(query.scalar_type()) : at::Tensor();
  if (options.document_starts.defined()) {
    const at::Tensor documents = DocumentMask(query, options.document_starts, key.size(2));
    mask = mask.defined() ? mask + documents : documents;
  }
  if (options.causal && (mask.defined() || !fused || query.size(2) != key.size(2))) {
    const at::Tensor causal = CausalMask(query, query.size(2), key.size(2));
    mask = mask.defined() ? mask + causal : causal;
  }

  // Of CUDA's fused kernels, only the 16-bit one without a mask shares key-value heads.
  const int64_t group = query.size(1) / key.size(1);
  if (group > 1 && (!fused || (query.is_cuda() && (mask.defined() || query.element_size() > 2)))) {
    const auto repeat = [&](const at::Tensor& x) {
      return x.unsqueeze(2).expand({-1, -1, group, -1, -1}).flatten(1, 2);
    };
    key = repeat(key);
    value = repeat(value);
  }

  at::Tensor output;
  if (fused) {
    if (options.dropout > 0) {
      // The kernel takes no generator.
      at::Generator generator = at::globalContext().defaultGenerator(query.device());
      const std::scoped_lock lock(generator.mutex());
      generator.set_current_seed(options.seed);
    }
    output = at::scaled_dot_product_attention(
        query, key, value, mask.defined() ? std::optional(mask) : std::nullopt, options.dropout,
        /*is_causal=*/options.causal && !mask.defined(), /*scale=*/std::nullopt,
        /*enable_gqa=*/query.size(1) != key.size(1));
  } else {
    output = AttendUnfused(query, key, value, mask, options);
  }
  return output.transpose(1, 2).flatten(2).flatten(0, 1);
}

}  // namespace lockstep
