#include "common/topology/shard_spec.h"

#include <algorithm>
#include <utility>

namespace lockstep {
namespace {

// `box` is one element wide before `dimension`, and `flat` counts within it.
void AppendBoxes(Box box, size_t dimension, Range flat, std::vector<Box>& boxes) {
  if (flat.empty()) return;
  const int64_t size = NumElements(ShapeOf(box));
  if (flat.size() == size) {
    boxes.push_back(std::move(box));
    return;
  }
  const int64_t origin = box[dimension].begin;
  const int64_t row = size / box[dimension].size();
  for (int64_t at = flat.begin; at < flat.end;) {
    const int64_t index = at / row;
    const int64_t whole_rows = at % row == 0 ? (flat.end - at) / row : 0;
    const int64_t rows = std::max<int64_t>(whole_rows, 1);
    const int64_t end = std::min(flat.end, (index + rows) * row);
    box[dimension] = {origin + index, origin + index + rows};
    AppendBoxes(box, dimension + 1, {at - index * row, end - index * row}, boxes);
    at = end;
  }
}

}  // namespace

int64_t NumElements(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

Range Intersect(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

Range EvenSplit(int64_t total, int parts, int index) {
  const auto start = [&](int64_t part) {
    return part * (total / parts) + std::min(part, total % parts);
  };
  return {start(index), start(index + 1)};
}

Box WholeBox(const Shape& shape) {
  Box box;
  for (const int64_t size : shape) box.push_back({0, size});
  return box;
}

Shape ShapeOf(const Box& box) {
  Shape shape;
  for (const Range range : box) shape.push_back(range.size());
  return shape;
}

std::optional<Box> Intersect(const Box& a, const Box& b) {
  Box common;
  for (size_t i = 0; i < a.size(); ++i) {
    common.push_back(Intersect(a[i], b[i]));
    if (common.back().empty()) return std::nullopt;
  }
  return common;
}

std::vector<Box> BoxesOfFlatRange(const Box& box, Range flat) {
  std::vector<Box> boxes;
  AppendBoxes(box, 0, flat, boxes);
  return boxes;
}

ShardSpec ShardSpec::Whole(std::string name, Shape shape) {
  Box box = WholeBox(shape);
  return {std::move(name), std::move(shape), std::move(box)};
}

ShardSpec ShardSpec::Slice(std::string name, Shape shape, int dimension, Range range) {
  ShardSpec shard = Whole(std::move(name), std::move(shape));
  shard.box[dimension] = range;
  return shard;
}

}  // namespace lockstep
