// How large a job's model is, and how much arithmetic training it takes.
#pragma once

#include <optional>

#include "lockstep/v1/job.pb.h"

namespace lockstep {

// What the built-in families have in common. Doubles, because products of them overflow integers.
struct TransformerSize {
  double vocabulary = 0;
  double hidden = 0;
  double intermediate = 0;
  int layers = 0;
  double heads = 0;
  double kv_heads = 0;
  double head_dim = 0;
  double learned_positions = 0;  // Rows of the position and token-type tables.
  double mlp_matrices = 2;       // Three if the MLP is gated.
  double experts = 0;
  double active_mlps = 1;  // How many a token goes through.
  bool tied = false;
  bool causal = true;
  bool head_transform = false;  // A dense layer before the output projection, as in BERT.
  bool residual_dropout = false;

  // Elements of the matrices. Biases and norms, a few in ten thousand, are left out.
  double table() const { return vocabulary * hidden; }
  double attention() const { return 2 * hidden * head_dim * (heads + kv_heads); }
  double mlp() const { return mlp_matrices * hidden * intermediate; }
  double parameters() const;

  // Multiply-adds for a token in the forward pass. Masked attention scores do not count.
  double ScoreProducts(int sequence_length) const;
  double LayerProducts(int sequence_length) const;
};

// `model` is resolved. Nothing for a graph, whose blocks only the workers know.
std::optional<TransformerSize> SizeOf(const v1::ModelSpec& model);

// How many fp32 values the optimizer keeps for each parameter, beside a master weight.
int OptimizerSlots(const v1::OptimizerSpec& optimizer);

// Of the matrix products of the forward and backward passes, without recomputation: the numerator
// of MFU. Zero for a graph.
double TrainingFlopsPerToken(const v1::JobSpec& job);

}  // namespace lockstep
