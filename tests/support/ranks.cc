#include "tests/support/ranks.h"

#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "ATen/CPUGeneratorImpl.h"
#include "ATen/Parallel.h"
#include "ATen/ops/randn.h"
#include "tests/support/nccl_rules.h"

namespace lockstep {

void RunRanks(const Layout& layout, const std::function<void(Fabric&)>& body,
              const RankOptions& options) {
  const std::string host = "127.0.0.1";
  const Mesh mesh = Mesh::Create(layout).value();
  NcclReferee referee(mesh.size());
  std::vector<std::unique_ptr<Backend>> backends(mesh.size());
  std::vector<std::unique_ptr<Fabric>> fabrics(mesh.size());
  for (int rank = 0; rank < mesh.size(); ++rank) {
    std::unique_ptr<Backend>& backend = backends[rank] = NewCpuBackend(host, options.transport);
    if (options.nccl_rules) backend = UnderNcclRules(std::move(backend), referee, rank);
    if (options.adapt) backend = options.adapt(std::move(backend), rank);
    fabrics[rank] = std::make_unique<Fabric>(*backend, mesh, rank, "test");
  }
  const int port = fabrics[0]->Listen(host, 0);

  std::mutex mutex;
  std::exception_ptr cause;
  const auto run = [&](Fabric* fabric) {
    try {
      at::set_num_threads(1);
      fabric->Join(host, port);
      body(*fabric);
      referee.Finish(fabric->rank());
    } catch (...) {
      const std::scoped_lock lock(mutex);
      if (!cause) cause = std::current_exception();
      for (const auto& other : fabrics) other->Abort();
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(fabrics.size());
  for (const auto& fabric : fabrics) threads.emplace_back(run, fabric.get());
  for (std::thread& thread : threads) thread.join();
  while (!fabrics.empty()) fabrics.pop_back();  // Rank 0 serves the store, so it goes last.
  referee.Check();
  if (cause) std::rethrow_exception(cause);
}

::testing::AssertionResult IsClose(const at::Tensor& actual, const at::Tensor& expected,
                                   double atol, double rtol) {
  if (!actual.defined() || !expected.defined()) {
    return ::testing::AssertionFailure() << "a tensor is undefined";
  }
  if (actual.sizes() != expected.sizes()) {
    return ::testing::AssertionFailure() << actual.sizes() << " is not " << expected.sizes();
  }
  const at::Tensor a = actual.detach().to(at::kDouble);
  const at::Tensor b = expected.detach().to(at::kDouble);
  if (a.allclose(b, rtol, atol)) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "they differ by " << a.sub(b).abs().max().item<double>()
                                       << " where the largest is " << b.abs().max().item<double>();
}

at::Tensor Noise(at::IntArrayRef shape, int seed) {
  return at::randn(shape, at::detail::createCPUGenerator(seed), at::kDouble);
}

at::Tensor BoxOf(const at::Tensor& whole, const Box& box) {
  at::Tensor view = whole;
  for (int64_t dimension = 0; const Range range : box) {
    view = view.slice(dimension++, range.begin, range.end);
  }
  return view;
}

}  // namespace lockstep
