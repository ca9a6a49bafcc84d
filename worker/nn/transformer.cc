#include "worker/nn/transformer.h"

#include <algorithm>
#include <stdexcept>

#include "absl/strings/str_format.h"
#include "worker/kernels/ops.h"

namespace lockstep {
namespace {

// The query features that stay on one rank: those of a key-value head, unless ranks share that.
int64_t QueryUnit(const SelfAttention::Options& options, int tp) {
  return options.head_dim * (tp > options.kv_heads ? 1 : options.heads / options.kv_heads);
}

std::vector<ColumnParallelLinear::Chunk> InputChunks(const SelfAttention::Options& options,
                                                     int tp) {
  const int64_t kv_heads = options.kv_heads;
  if (options.heads % kv_heads != 0 ||
      (tp > kv_heads && (options.heads % tp != 0 || tp % kv_heads != 0))) {
    throw std::invalid_argument(absl::StrFormat(
        "%d heads and %d key-value heads do not split over tp=%d", options.heads, kv_heads, tp));
  }
  const int copies = std::max(1, tp / static_cast<int>(kv_heads));
  const int64_t query = options.heads * options.head_dim;
  const int64_t key = kv_heads * options.head_dim;
  const int64_t query_unit = QueryUnit(options, tp);
  const std::vector<std::string>& names = options.input_names;
  if (names.size() == 1) {
    const int64_t all = query + 2 * key;
    return {{names[0], all, {0, query}, 1, query_unit},
            {names[0], all, {query, query + key}, copies, options.head_dim},
            {names[0], all, {query + key, all}, copies, options.head_dim}};
  }
  return {{names.at(0), query, {0, query}, 1, query_unit},
          {names.at(1), key, {0, key}, copies, options.head_dim},
          {names.at(2), key, {0, key}, copies, options.head_dim}};
}

at::Tensor Activate(Activation activation, const at::Tensor& x) {
  if (activation == Activation::kSwiGlu) return SwiGlu(x);
  return Gelu(x, /*tanh=*/activation == Activation::kGeluTanh);
}

}  // namespace

SelfAttention::SelfAttention(const BuildContext& build, const Options& options)
    : options_(options),
      local_kv_heads_(std::max<int64_t>(
          1, EvenSplit(options.kv_heads, build.tp.size(), build.tp.rank()).size())),
      input_(build, options.hidden, InputChunks(options, build.tp.size()), options.input),
      output_(build, options.output_name, options.heads * options.head_dim, options.hidden,
              options.output, QueryUnit(options, build.tp.size())) {
  if (options.rotary_positions > 0) {
    rotation_ =
        Rotation::ForPositions(options.rotary_positions,
                               options.rotary_frequencies.empty()
                                   ? RotaryFrequencies(options.head_dim, options.rotary_theta)
                                   : options.rotary_frequencies,
                               build.store->tensor_options());
  }
}

at::Tensor SelfAttention::operator()(Context& context, const at::Tensor& x,
                                     const at::Tensor& mask) const {
  const auto [batch, length, offset] = context.geometry;
  Rotation rotation = rotation_;
  if (rotation.cos.defined() && offset > 0) {
    rotation = {rotation.cos.slice(0, offset), rotation.sin.slice(0, offset)};
  }
  Heads heads = SplitHeads(input_(context, x), batch, local_kv_heads_, options_.head_dim, rotation);
  heads.key = context.WithEarlierSlices(heads.key, 1);
  heads.value = context.WithEarlierSlices(heads.value, 1);

  AttendOptions attend = {.causal = options_.causal,
                          .mask = mask,
                          .document_starts = context.document_starts,
                          .document_bounds = context.document_bounds,
                          .window = options_.window,
                          .warn = context.warn};
  if (context.training && options_.dropout > 0) {
    attend.dropout = options_.dropout;
    attend.seed = context.random.NextSeed(kRankStream);
  }
  return output_(context, Attend(heads, attend));
}

at::Tensor Mlp::operator()(Context& context, const at::Tensor& x) const {
  return down(context, Activate(activation, up(context, x)));
}

at::Tensor Mlp::Local(Context& context, const at::Tensor& x) const {
  return down.Local(context, Activate(activation, up.Local(context, x)));
}

at::Tensor TransformerLayer::operator()(Context& context, const at::Tensor& x,
                                        const at::Tensor& mask) const {
  const auto dropped = [&](const at::Tensor& branch) {
    return context.Dropout(branch, residual_dropout, tp);
  };
  if (!norm_first) {
    const at::Tensor h = attention_norm.OfSum(context, x, dropped(attention(context, x, mask)));
    return mlp_norm.OfSum(context, h, dropped(mlp(context, h)));
  }
  const Residual first = attention_norm.AfterSum(context, x);
  const Residual second =
      mlp_norm.AfterSum(context, first.sum, dropped(attention(context, first.normalized, mask)));
  return second.sum + dropped(mlp(context, second.normalized));
}

}  // namespace lockstep
