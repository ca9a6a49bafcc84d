#include "common/topology/mesh.h"

#include "absl/strings/str_format.h"

namespace lockstep {
namespace {

// The `size` ranks, `stride` apart, among which `rank` falls.
std::vector<int> Strided(int rank, int stride, int size) {
  const int first = rank - (rank / stride % size) * stride;
  std::vector<int> group(size);
  for (int i = 0; i < size; ++i) group[i] = first + i * stride;
  return group;
}

}  // namespace

absl::StatusOr<Mesh> Mesh::Create(const Layout& layout) {
  const auto [tp, dp, pp, ep] = layout;
  if (tp < 1 || dp < 1 || pp < 1 || ep < 1) {
    return absl::InvalidArgumentError(
        absl::StrFormat("tp=%d, dp=%d, pp=%d and ep=%d must all be at least 1", tp, dp, pp, ep));
  }
  if (static_cast<double>(tp) * dp * pp > kMaxSize) {
    return absl::InvalidArgumentError(
        absl::StrFormat("tp=%d x dp=%d x pp=%d is more than %d ranks", tp, dp, pp, kMaxSize));
  }
  if (dp % ep != 0) {
    return absl::InvalidArgumentError(absl::StrFormat("ep=%d must divide dp=%d", ep, dp));
  }
  return Mesh(layout);
}

Coordinate Mesh::CoordinateOf(int rank) const {
  return {.tp = rank % layout_.tp,
          .dp = rank / layout_.tp % layout_.dp,
          .pp = rank / (layout_.tp * layout_.dp)};
}

int Mesh::RankOf(const Coordinate& coordinate) const {
  return coordinate.tp + layout_.tp * (coordinate.dp + layout_.dp * coordinate.pp);
}

std::vector<int> Mesh::Group(Axis axis, int rank) const {
  const auto [tp, dp, pp, ep] = layout_;
  switch (axis) {
    case Axis::kTensor:
      return Strided(rank, 1, tp);
    case Axis::kData:
      return Strided(rank, tp, dp);
    case Axis::kPipeline:
      return Strided(rank, tp * dp, pp);
    case Axis::kExpert:
      return Strided(rank, tp, ep);
    case Axis::kExpertData:
      return Strided(rank, tp * ep, dp / ep);
    case Axis::kWorld:
      break;
  }
  return Strided(rank, 1, size());
}

std::optional<int> Mesh::PreviousRank(int rank) const {
  const int previous = rank - layout_.tp * layout_.dp;
  return previous >= 0 ? std::optional(previous) : std::nullopt;
}

std::optional<int> Mesh::NextRank(int rank) const {
  const int next = rank + layout_.tp * layout_.dp;
  return next < size() ? std::optional(next) : std::nullopt;
}

}  // namespace lockstep
