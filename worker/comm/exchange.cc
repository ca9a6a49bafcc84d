#include "worker/comm/exchange.h"

#include <algorithm>
#include <cstring>
#include <sstream>

#include "ATen/ops/empty.h"
#include "ATen/ops/full.h"
#include "ATen/ops/zeros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/topology/shard_spec.h"

namespace lockstep {
namespace {

constexpr absl::string_view kRefused = "refused: ";

// For each key, the number of dimensions and their sizes; or what is wrong.
std::string DescribeShapes(const std::vector<std::string>& keys, const KeyedTensors& tensors,
                           at::ScalarType dtype) {
  std::string text;
  for (const std::string& key : keys) {
    const auto found = tensors.find(key);
    if (found == tensors.end()) return absl::StrCat(kRefused, "the source rank has no ", key);
    const at::Tensor& tensor = found->second;
    if (tensor.scalar_type() != dtype) {
      return absl::StrCat(kRefused, key, " is ", c10::toString(tensor.scalar_type()), ", not ",
                          c10::toString(dtype));
    }
    absl::StrAppend(&text, tensor.dim(), " ", absl::StrJoin(tensor.sizes(), " "), " ");
  }
  return text;
}

}  // namespace

std::vector<std::string> AllGatherText(Communicator& group, c10::Device device,
                                       const std::string& text) {
  const auto options = at::TensorOptions(device).dtype(at::kLong);
  at::Tensor sizes = at::empty({group.size()}, options);
  group.AllGather(sizes, at::full({1}, static_cast<int64_t>(text.size()), options)).Wait();
  sizes = sizes.cpu();

  const int64_t width = sizes.max().item<int64_t>() + 1;
  const at::Tensor mine = at::zeros({width}, at::kByte);
  std::memcpy(mine.data_ptr(), text.data(), text.size());
  at::Tensor all = at::empty({group.size() * width}, options.dtype(at::kByte));
  group.AllGather(all, mine.to(device)).Wait();
  all = all.cpu();

  std::vector<std::string> texts(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    texts[rank].assign(static_cast<const char*>(all.data_ptr()) + rank * width,
                       sizes.data_ptr<int64_t>()[rank]);
  }
  return texts;
}

std::vector<bool> OnAnyRank(Communicator& group, c10::Device device, std::vector<bool> flags) {
  at::Tensor counts = at::empty({static_cast<int64_t>(flags.size())}, at::kInt);
  std::copy(flags.begin(), flags.end(), counts.data_ptr<int>());
  counts = counts.to(device);
  group.AllReduce(counts).Wait();
  counts = counts.cpu();
  std::copy_n(counts.data_ptr<int>(), flags.size(), flags.begin());
  return flags;
}

KeyedTensors BroadcastKeyed(Communicator& group, c10::Device device,
                            const std::vector<std::string>& keys, const KeyedTensors& tensors,
                            at::ScalarType dtype) {
  const bool source = group.rank() == 0;
  const std::string description =
      AllGatherText(group, device, source ? DescribeShapes(keys, tensors, dtype) : "").front();
  if (absl::string_view problem = description; absl::ConsumePrefix(&problem, kRefused)) {
    throw std::invalid_argument(absl::StrCat("cannot broadcast: ", problem));
  }

  std::istringstream numbers(description);
  std::vector<Shape> shapes(keys.size());
  int64_t total = 0;
  for (Shape& shape : shapes) {
    size_t dimensions = 0;
    numbers >> dimensions;
    shape.resize(dimensions);
    for (int64_t& size : shape) numbers >> size;
    total += NumElements(shape);
  }

  const at::Tensor flat = at::empty({total}, at::TensorOptions(device).dtype(dtype));
  KeyedTensors result;
  int64_t offset = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    const at::Tensor view = flat.narrow(0, offset, NumElements(shapes[i])).view(shapes[i]);
    if (source) view.copy_(tensors.at(keys[i]).detach());
    offset += view.numel();
    result[keys[i]] = view;
  }
  group.Broadcast(flat, /*root=*/0).Wait();
  return result;
}

}  // namespace lockstep
