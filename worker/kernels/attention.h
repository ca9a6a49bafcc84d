// Attention on one device. Both functions are differentiable.
#pragma once

#include <cstdint>
#include <vector>

#include "ATen/core/Tensor.h"

namespace lockstep {

// Each is [batch, length, heads, head_dim]; keys and values may have fewer heads, and be longer.
struct Heads {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
};

// The angles of rotary position embedding, [length, 1, head_dim / 2] each.
struct Rotation {
  at::Tensor cos;
  at::Tensor sin;

  static Rotation ForPositions(int64_t positions, const std::vector<double>& frequencies,
                               const at::TensorOptions& options);
  static Rotation ForPositions(int64_t positions, int64_t head_dim, double theta,
                               const at::TensorOptions& options);
};

// How far each pair of a head's elements turns from one position to the next, in radians.
std::vector<double> RotaryFrequencies(int64_t head_dim, double theta);

// Takes qkv: [batch, length, heads + 2 * kv_heads, head_dim] apart, and rotates its queries and
// keys as Llama does, unless `rotation` is empty.
Heads SplitHeads(const at::Tensor& qkv, int64_t kv_heads, const Rotation& rotation);

struct AttendOptions {
  // The queries are the last positions of the keys, and each sees those up to its own.
  bool causal = true;
  // Added to the scores; broadcasts to [batch, heads, queries, keys].
  at::Tensor mask;
  double dropout = 0;
  uint64_t seed = 0;
  // Optional, int64 [batch, queries]: the key at which each query's document starts. A query then
  // sees only its own document.
  at::Tensor document_starts;
};

// -> [batch * length, heads * head_dim]
at::Tensor Attend(const Heads& heads, const AttendOptions& options);

}  // namespace lockstep
