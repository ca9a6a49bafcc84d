#include "worker/doctor/probes.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <functional>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

#include "ATen/ops/arange.h"
#include "ATen/ops/ones.h"
#include "ATen/ops/zeros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "worker/comm/exchange.h"
#include "worker/device/marker.h"
#include "worker/kernels/ops.h"

namespace lockstep {
namespace {

constexpr int kTries = 4;

double BestSeconds(c10::Device device, const std::function<void()>& work) {
  double best = std::numeric_limits<double>::infinity();
  for (int i = 0; i < kTries; ++i) {
    const Marker start(device);
    work();
    best = std::min(best, Marker(device).SecondsSince(start));
  }
  return best;
}

// Whole numbers from 0 to `period` - 1, whose sums and products are exact.
at::Tensor Pattern(int64_t count, int period, c10::Device device) {
  const at::Tensor once = at::arange(period, at::TensorOptions(device).dtype(at::kFloat));
  return once.repeat({count / period + 1}).narrow(0, 0, count);
}

}  // namespace

double ProbeProducts(c10::Device device, at::ScalarType dtype) {
  // No sum passes 256, up to which bf16 has every whole number.
  const at::Tensor a = Pattern(67 * 61, 3, device).view({67, 61});
  const at::Tensor b = Pattern(61 * 53, 3, device).view({61, 53});
  const at::Tensor expected = a.cpu().to(at::kLong).mm(b.cpu().to(at::kLong));
  if (!MatrixProduct(a.to(dtype), b.to(dtype)).cpu().to(at::kLong).equal(expected)) {
    throw std::runtime_error(
        absl::StrCat("a matrix product in ", c10::toString(dtype), " is wrong"));
  }

  // Some processors are hundreds of times slower in some dtypes, so sizes grow while they are
  // quick.
  constexpr double kLongEnough = 0.015;
  double best = 0;
  double seconds = 0;
  for (int64_t n = 128; n <= (device.is_cuda() ? 8192 : 2048) && seconds < kLongEnough; n *= 2) {
    const at::Tensor matrix = Pattern(n * n, 101, device).sub(50).div_(64).to(dtype).view({n, n});
    seconds = BestSeconds(device, [&] { MatrixProduct(matrix, matrix.t()); });
    best = std::max(best, 2 * static_cast<double>(n * n * n) / seconds);
  }
  return best;
}

double ProbeMemory(c10::Device device) {
  const at::Tensor from = at::ones({device.is_cuda() ? 128 << 20 : 32 << 20}, device);
  const at::Tensor to = from.new_zeros(from.sizes());
  const double seconds = BestSeconds(device, [&] { to.copy_(from); });
  if (!to.equal(from)) throw std::runtime_error("a copy differs from its source");
  return 2 * static_cast<double>(from.nbytes()) / seconds;
}

LinkFigures ProbeLinks(Communicator& group, c10::Device device) {
  const int rank = group.rank();
  const int size = group.size();
  const int64_t part = (device.is_cuda() ? 32 << 20 : 2 << 20) / size;
  const at::Tensor pattern = Pattern(size * part, 251, device).view({size, part});
  const at::Tensor ranks = at::arange(size, pattern.options()).unsqueeze(1);
  const at::Tensor sum = pattern.mul(size).add_(size * (size - 1) / 2);
  const at::Tensor mine = pattern.add(rank);
  const at::Tensor whole = mine.clone();
  const at::Tensor result = mine.clone();
  const std::vector<int64_t> one_row_each(size, 1);
  const int previous = (rank + size - 1) % size;

  LinkFigures figures = {.ranks = size};
  // `share` is how much of the whole tensor must pass through a rank's link.
  const auto probe = [&](const std::string& name, double share, const at::Tensor& output,
                         const at::Tensor& expected, const std::function<Pending()>& start) {
    whole.copy_(mine);
    result.fill_(-1);
    start().Wait();
    const std::vector<std::string> verdicts =
        AllGatherText(group, device, output.equal(expected) ? "" : "wrong");
    if (const auto bad = std::ranges::find(verdicts, "wrong"); bad != verdicts.end()) {
      throw std::runtime_error(
          absl::StrCat(name, " gave rank ", bad - verdicts.begin(), " a wrong result"));
    }
    figures.bandwidth[name] =
        share * static_cast<double>(whole.nbytes()) / BestSeconds(device, [&] { start().Wait(); });
  };
  const double others = (size - 1.0) / size;
  probe("all_reduce", 2 * others, whole, sum, [&] { return group.AllReduce(whole); });
  probe("reduce_scatter", others, result[0], sum[rank],
        [&] { return group.ReduceScatter(result[0], whole); });
  probe("all_gather", others, result, pattern[0].add(ranks),
        [&] { return group.AllGather(result, mine[0]); });
  probe("broadcast", 1, whole, pattern, [&] { return group.Broadcast(whole, /*root=*/0); });
  probe("all_to_all", others, result, pattern[rank].add(ranks),
        [&] { return group.AllToAll(result, mine, one_row_each, one_row_each); });
  // Round a ring. A send blocks until it is received, so only every other rank sends first.
  probe("send", 1, result, pattern.add(previous), [&] {
    if (rank % 2 == 0) group.Send(mine, (rank + 1) % size).Wait();
    group.Recv(result, previous).Wait();
    return rank % 2 == 0 ? Pending() : group.Send(mine, (rank + 1) % size);
  });

  constexpr int kInARow = 20;
  const at::Tensor number = at::zeros({1}, device);
  const auto in_a_row = [&] {
    for (int i = 0; i < kInARow; ++i) group.AllReduce(number).Wait();
  };
  figures.latency = BestSeconds(device, in_a_row) / kInARow;
  return figures;
}

void UnmapLibraryPages() {
  std::ifstream mappings("/proc/self/smaps");
  std::string library;  // The heading of the latest mapping, if that is a read-only library's.
  for (std::string line; std::getline(mappings, line);) {
    const std::vector<std::string> words = absl::StrSplit(line, ' ', absl::SkipEmpty());
    if (words.size() < 2) continue;
    if (!words[0].ends_with(':')) {
      library = words[1][1] == '-' && absl::StrContains(words.back(), ".so") ? words[0] : "";
    } else if (words[0] == "Anonymous:" && words[1] == "0" && !library.empty()) {
      const uintptr_t begin = std::stoull(library, nullptr, 16);
      const uintptr_t end = std::stoull(library.substr(library.find('-') + 1), nullptr, 16);
      madvise(std::bit_cast<void*>(begin), end - begin, MADV_DONTNEED);
    }
  }
}

}  // namespace lockstep
