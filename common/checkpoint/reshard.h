// The planning behind resharding: whether boxes make up a tensor, and what one box takes from
// another. No I/O.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/topology/shard_spec.h"

namespace lockstep {

// The most boxes in which one tensor may be stored.
inline constexpr size_t kMaxBoxes = 32768;

// `0:4,8:16`; empty for a scalar's box.
std::string FormatBox(const Box& box);

// Whether `box` has elements, and all of them lie within `shape`.
bool IsBoxOf(const Box& box, const Shape& shape);

// Whether every element of `shape` is in exactly one of `boxes`. The message continues a sentence
// that starts with the tensor's name.
absl::Status CheckExactCover(const Shape& shape, std::vector<Box> boxes);

// The elements that two boxes share, as equally long runs that are contiguous in both. Offsets
// count elements in each box's own row-major order, and rise from run to run.
class SharedRuns {
 public:
  // None if the boxes share nothing.
  static std::optional<SharedRuns> Of(const Box& source, const Box& target);

  int64_t length() const { return length_; }
  int64_t source_offset() const { return source_offset_; }
  int64_t target_offset() const { return target_offset_; }

  // The elements from the start to the end of a stretch: a series of runs that lie at most
  // `max_gap` elements apart in the source. All stretches are equally long.
  int64_t StretchLength(int64_t max_gap) const;

  // Moves to the next run; false after the last.
  bool Next();

 private:
  struct Axis {
    int64_t size;
    int64_t source_stride;
    int64_t target_stride;
    int64_t index = 0;
  };

  std::vector<Axis> axes_;  // Those that runs do not span, innermost first.
  int64_t length_ = 1;
  int64_t source_offset_ = 0;
  int64_t target_offset_ = 0;
};

}  // namespace lockstep
