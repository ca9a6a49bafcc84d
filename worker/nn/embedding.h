// Lookup tables, [entries, features], named NAME.weight. Ids are int64 and in range.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "worker/nn/context.h"

namespace lockstep {

// Each rank holds some of the entries.
class VocabularyParallelEmbedding {
 public:
  // Looking up the `padding` entry adds nothing to its gradient.
  VocabularyParallelEmbedding(const BuildContext& build, const std::string& name, int64_t entries,
                              int64_t features, double stddev,
                              std::optional<int64_t> padding = std::nullopt);

  // ids: any shape -> [local tokens, features]
  at::Tensor operator()(Context& context, const at::Tensor& ids) const;

  const Parameter& weight() const { return *weight_; }

 private:
  TensorParallel tp_;
  const Parameter* weight_;
  std::optional<int64_t> padding_;
};

// Each rank holds some of the features of every entry.
class FeatureParallelEmbedding {
 public:
  FeatureParallelEmbedding(const BuildContext& build, const std::string& name, int64_t entries,
                           int64_t features, double stddev);

  // ids: any shape -> [tokens, features], the same on every rank
  at::Tensor operator()(Context& context, const at::Tensor& ids) const;

 private:
  TensorParallel tp_;
  const Parameter* weight_;
};

// Every rank holds an entry for each position.
class PositionEmbedding {
 public:
  PositionEmbedding(const BuildContext& build, const std::string& name, int64_t positions,
                    int64_t features, double stddev);

  // -> [local tokens, features]
  at::Tensor operator()(const Geometry& geometry) const;
  // The same, but positions restart with each document if the context keeps documents apart.
  at::Tensor operator()(const Context& context) const;

 private:
  TensorParallel tp_;
  const Parameter* weight_;
};

}  // namespace lockstep
