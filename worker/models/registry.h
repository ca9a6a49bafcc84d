// The kinds of block from which a job's `model.graph` is wired.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "worker/models/language_model.h"

namespace lockstep {

// One block's `options`. A getter throws std::invalid_argument, naming the option, if it is of the
// wrong type, or missing and without a fallback. An option that nothing asks for is an error too.
class BlockOptions {
 public:
  using Value = std::variant<std::monostate, bool, double, std::string>;
  static constexpr int64_t kMaxSize = 1 << 24;

  BlockOptions(std::string name, const ModelSettings& settings, std::map<std::string, Value> values)
      : name_(std::move(name)), settings_(settings), values_(std::move(values)) {}

  // The block's. Start the names of its parameters with it.
  const std::string& name() const { return name_; }
  const ModelSettings& settings() const { return settings_; }

  // A whole number from 1 to kMaxSize.
  int Size(const std::string& key, std::optional<int> fallback = std::nullopt);
  double Number(const std::string& key, std::optional<double> fallback = std::nullopt);
  bool Flag(const std::string& key, bool fallback = false);
  std::string Text(const std::string& key, std::optional<std::string> fallback = std::nullopt);

  void CheckAllUsed() const;

 private:
  template <typename T>
  T Get(const std::string& key, std::optional<T> fallback, const char* expected);

  std::string name_;
  ModelSettings settings_;
  std::map<std::string, Value> values_;
  std::set<std::string> asked_;
};

// Runs on every rank, and must give the same definition on each.
using BlockKind = std::function<BlockDefinition(BlockOptions&)>;
using BlockRegistry = std::map<std::string, BlockKind>;

// The kinds that docs/models.md lists.
BlockRegistry BuiltInBlocks();

}  // namespace lockstep
