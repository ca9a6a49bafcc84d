// Where each rank sits in a tp x dp x pp layout, and who its groups are.
#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"

namespace lockstep {

struct Layout {
  int tp = 1;
  int dp = 1;
  int pp = 1;
  int ep = 1;  // Expert groups are cut out of the data-parallel ranks, so it divides dp.
};

struct Coordinate {
  int tp = 0;
  int dp = 0;
  int pp = 0;

  bool operator==(const Coordinate&) const = default;
};

// A group is the ranks that differ only along an axis.
enum class Axis {
  kTensor,
  kData,
  kPipeline,
  kExpert,      // Neighbouring data-parallel ranks that together hold every expert once.
  kExpertData,  // The data-parallel ranks that hold the same experts.
  kWorld,
};

// An immutable map between ranks and coordinates. tp varies fastest, then dp, then pp.
class Mesh {
 public:
  static constexpr int kMaxSize = 1 << 16;

  static absl::StatusOr<Mesh> Create(const Layout& layout);

  const Layout& layout() const { return layout_; }
  int size() const { return layout_.tp * layout_.dp * layout_.pp; }

  Coordinate CoordinateOf(int rank) const;
  int RankOf(const Coordinate& coordinate) const;

  // The members of `rank`'s group, in ascending order.
  std::vector<int> Group(Axis axis, int rank) const;
  // The member from which a group broadcasts.
  int SourceRank(Axis axis, int rank) const { return Group(axis, rank).front(); }

  // Pipeline neighbours; none past either end.
  std::optional<int> PreviousRank(int rank) const;
  std::optional<int> NextRank(int rank) const;

 private:
  explicit Mesh(const Layout& layout) : layout_(layout) {}

  Layout layout_;
};

}  // namespace lockstep
