#include "worker/nn/block.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "worker/kernels/ops.h"

namespace lockstep {

TensorType TensorType::Activations(at::ScalarType dtype, int64_t features) {
  return {dtype, {kTokens, features}};
}

TensorType TensorType::Ids() { return {at::kLong, {kBatch, kLength}, /*requires_grad=*/false}; }

TensorType TensorType::Loss(at::ScalarType dtype) { return {WideType(dtype), {}}; }

Shape TensorType::ShapeFor(const Geometry& geometry, const TensorParallel& tp) const {
  Shape sizes = shape;
  std::ranges::replace(sizes, kBatch, geometry.batch);
  std::ranges::replace(sizes, kLength, geometry.length);
  std::ranges::replace(sizes, kTokens,
                       geometry.batch * geometry.length / (tp.sequence_parallel ? tp.size() : 1));
  return sizes;
}

bool TensorType::IsSplit(const TensorParallel& tp) const {
  return tp.sequence_parallel && std::ranges::find(shape, kTokens) != shape.end();
}

std::string TensorType::ToString() const {
  const auto append = [](std::string* text, int64_t size) {
    if (size >= 0) absl::StrAppend(text, size);
    if (size == kBatch) text->append("batch");
    if (size == kLength) text->append("length");
    if (size == kTokens) text->append("tokens");
  };
  return absl::StrCat(c10::toString(dtype), "[", absl::StrJoin(shape, ", ", append), "]");
}

}  // namespace lockstep
