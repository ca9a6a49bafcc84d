// The arithmetic of sharded tensors: which box of a logical tensor a rank holds.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

using Shape = std::vector<int64_t>;

int64_t NumElements(const Shape& shape);

// The half-open interval [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool operator==(const Range&) const = default;
};

Range Intersect(Range a, Range b);

// Part `index` of [0, total) cut into `parts`; the first parts take the remainder.
Range EvenSplit(int64_t total, int parts, int index);

// One range for each dimension. A scalar's box has none, and holds one element.
using Box = std::vector<Range>;

Box WholeBox(const Shape& shape);
Shape ShapeOf(const Box& box);
// None if the boxes share no element.
std::optional<Box> Intersect(const Box& a, const Box& b);

// The boxes that hold elements `flat` of `box`, counted in row-major order. They come in that
// order, and each is contiguous in it. This is how ZeRO's flat ranges become boxes.
std::vector<Box> BoxesOfFlatRange(const Box& box, Range flat);

// A box of a tensor whose name and shape no layout changes.
struct ShardSpec {
  std::string name;
  Shape global_shape;
  Box box;

  static ShardSpec Whole(std::string name, Shape shape);
  // `range` along `dimension`, and all of every other dimension.
  static ShardSpec Slice(std::string name, Shape shape, int dimension, Range range);

  Shape shape() const { return ShapeOf(box); }
  int64_t size() const { return NumElements(shape()); }
  bool operator==(const ShardSpec&) const = default;
};

}  // namespace lockstep
