#include "worker/kernels/cpu_attention.h"

#include "worker/kernels/autograd.h"
#include "worker/kernels/cpu/attention.h"
#include "worker/kernels/cpu/rows.h"
#include "worker/kernels/cpu_tensors.h"
#include "worker/kernels/ops.h"

namespace lockstep {
namespace {

bool IsHeadArray(const at::Tensor& x) {
  return HasCpuKernels(x) && x.dim() == 4 && x.stride(3) == 1;
}

cpu::HeadArray Array(const at::Tensor& x) {
  return {x.data_ptr<float>(), x.stride(0), x.stride(1), x.stride(2)};
}

}  // namespace

bool RotateOnCpu(const at::Tensor& to, const at::Tensor& from, const Rotation& rotation, int sign) {
  if (!IsHeadArray(to) || !IsHeadArray(from) || to.sizes() != from.sizes()) return false;
  cpu::Turn turn = {from.size(0), from.size(1), from.size(2), from.size(3)};
  if (rotation.cos.defined()) {
    const auto fits = [&](const at::Tensor& table) {
      return HasCpuKernels(table) && table.is_contiguous() && turn.head_dim % 2 == 0 &&
             table.sizes().equals({turn.length, 1, turn.head_dim / 2});
    };
    if (!fits(rotation.cos) || !fits(rotation.sin)) return false;
    turn.cos = rotation.cos.data_ptr<float>();
    turn.sin = rotation.sin.data_ptr<float>();
    turn.sign = static_cast<float>(sign);
  }
  cpu::Rotate(turn, Array(from), Array(to));
  return true;
}

bool CanAttendOnCpu(const Heads& heads, const AttendOptions& options) {
  const auto& [query, key, value] = heads;
  if (!IsHeadArray(query) || !IsHeadArray(key) || !IsHeadArray(value)) return false;
  const at::Tensor& starts = options.document_starts;
  // A single query, as when generating text, would leave most of a vector idle.
  return options.dropout == 0 && !options.mask.defined() && query.size(1) > 1 &&
         key.sizes() == value.sizes() && key.size(0) == query.size(0) &&
         key.size(1) >= query.size(1) && query.size(2) % key.size(2) == 0 &&
         key.size(3) == query.size(3) &&
         (!starts.defined() || (options.causal && starts.is_cpu() &&
                                starts.sizes().equals({query.size(0), query.size(1)})));
}

at::Tensor AttendOnCpu(const Heads& heads, const AttendOptions& options) {
  const at::Tensor query = heads.query.variable_data();
  const at::Tensor key = heads.key.variable_data();
  const at::Tensor value = heads.value.variable_data();
  const at::Tensor& given = options.document_starts;
  const at::Tensor starts = given.defined() ? given.contiguous() : given;
  const at::Tensor output = NewFloats(query.sizes());
  const at::Tensor log_sums = NewFloats(query.sizes().slice(0, 3));
  const cpu::Attention attention = {
      .batch = query.size(0),
      .queries = query.size(1),
      .keys = key.size(1),
      .heads = query.size(2),
      .kv_heads = key.size(2),
      .head_dim = query.size(3),
      .causal = options.causal,
      .first_keys = starts.defined() ? starts.data_ptr<int64_t>() : nullptr,
      .query = Array(query),
      .key = Array(key),
      .value = Array(value),
      .output = Array(output),
      .log_sums = log_sums.data_ptr<float>()};
  cpu::AttentionForward(attention);

  const auto backward = [attention, kept = Tensors{query, key, value, output, log_sums, starts}](
                            const Tensors& gradients) {
    const cpu::Attention& a = attention;
    const at::Tensor of_output = gradients[0].contiguous().view(kept[0].sizes());
    const int parts = cpu::AttentionParts(a);
    const at::Tensor of_query = NewFloats(of_output.sizes());
    const at::Tensor of_key = NewFloats({parts * a.batch, a.keys, a.kv_heads, a.head_dim});
    const at::Tensor of_value = NewFloats(of_key.sizes());
    cpu::AttentionBackward(
        a, {Array(of_output), Array(of_query), Array(of_key), Array(of_value), parts});
    const auto whole = [&](const at::Tensor& x) {
      return parts == 1 ? x : x.unflatten(0, {parts, a.batch}).sum(0);
    };
    return Tensors{of_query, whole(of_key), whole(of_value)};
  };
  return Differentiable(Tensors{output.view({attention.batch * attention.queries, -1})},
                        {heads.query, heads.key, heads.value}, backward)
      .front();
}

}  // namespace lockstep
