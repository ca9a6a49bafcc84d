// The parts of a tensor-parallel transformer. Each maps [local tokens, hidden] to the same.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/kernels/attention.h"
#include "worker/nn/linear.h"
#include "worker/nn/norm.h"

namespace lockstep {

// Each rank has some of the key-value heads, not always equally many, with their query heads. A
// larger group is a multiple of `kv_heads` and divides `heads`.
class SelfAttention {
 public:
  struct Options {
    // The query, key and value projections, or a single name if they are one tensor.
    std::vector<std::string> input_names;
    std::string output_name;
    int64_t hidden = 0;
    int64_t heads = 0;
    int64_t kv_heads = heads;
    int64_t head_dim = hidden / heads;
    bool causal = true;
    double dropout = 0;
    // Rotary embedding for so many positions; none for zero.
    int64_t rotary_positions = 0;
    double rotary_theta = 10000;
    LinearOptions input;
    LinearOptions output = input;
    // If given, these head_dim / 2 take the place of the ones that follow from `rotary_theta`.
    std::vector<double> rotary_frequencies;
    // If positive, a token sees only so many, itself included. For causal attention.
    int64_t window = 0;
  };

  SelfAttention(const BuildContext& build, const Options& options);

  // `mask`, if given, is added to the scores: [batch or 1, 1, queries or 1, keys].
  at::Tensor operator()(Context& context, const at::Tensor& x, const at::Tensor& mask = {}) const;

 private:
  Options options_;
  int64_t local_kv_heads_;
  ColumnParallelLinear input_;
  RowParallelLinear output_;
  Rotation rotation_;
};

enum class Activation : uint8_t {
  kSwiGlu,  // Takes two chunks, the gate first.
  kGelu,
  kGeluTanh,
};

struct Mlp {
  ColumnParallelLinear up;
  Activation activation;
  RowParallelLinear down;

  at::Tensor operator()(Context& context, const at::Tensor& x) const;
  // Within a region: [tokens, hidden] -> this rank's part of the sum, without `down`'s bias.
  at::Tensor Local(Context& context, const at::Tensor& x) const;
};

struct TransformerLayer {
  TensorParallel tp;
  Norm attention_norm;
  SelfAttention attention;
  Norm mlp_norm;
  Layer mlp;
  // Whether a norm comes before its branch, as in Llama, or after the residual sum, as in BERT.
  bool norm_first = true;
  double residual_dropout = 0;

  at::Tensor operator()(Context& context, const at::Tensor& x, const at::Tensor& mask = {}) const;
};

}  // namespace lockstep
