// An ordinary libtorch module, wrapped, against plain SGD on the whole batch.

#include "worker/optim/data_parallel.h"

#include "gmock/gmock.h"
#include "tests/support/ranks.h"
#include "torch/nn/module.h"

namespace lockstep {
namespace {

constexpr double kRate = 0.05;

class Network : public torch::nn::Module {
 public:
  explicit Network(int seed)
      : first_(register_parameter("first", Noise({4, 4}, seed))),
        frozen_(register_parameter("frozen", Noise({4, 4}, seed + 1), /*requires_grad=*/false)),
        unused_(register_parameter("unused", Noise({3}, seed + 2))),
        rare_(register_parameter("rare", Noise({4}, seed + 3))),
        tied_(register_parameter("tied", first_)),
        shift_(register_buffer("shift", Noise({4}, seed + 4))) {}

  // Only a batch with a marked row touches `rare`.
  at::Tensor Loss(const at::Tensor& x, const at::Tensor& marked) const {
    at::Tensor y = x.mm(first_).tanh().mm(frozen_).add(shift_).tanh().mm(tied_.t());
    if (marked.any().item<bool>()) y = y.add(marked.outer(rare_));
    return y.square().mean();
  }

 private:
  at::Tensor first_;
  at::Tensor frozen_;
  at::Tensor unused_;
  at::Tensor rare_;
  at::Tensor tied_;
  at::Tensor shift_;
};

at::Tensor Marked() {
  at::Tensor marked = Noise({8}, 0).zero_();
  marked[1] = 1;
  return marked;
}

NamedTensors AfterFivePlainSteps() {
  const Network network(0);
  for (int step = 0; step < 5; ++step) {
    network.Loss(Noise({8, 4}, 100 + step), Marked()).backward();
    for (const at::Tensor& parameter : network.parameters()) {
      if (!parameter.grad().defined()) continue;
      parameter.detach().sub_(std::exchange(parameter.mutable_grad(), {}), kRate);
    }
  }
  return NamedState(network);
}

// Counts the reductions of gradients that pass through it.
class Counting final : public Communicator {
 public:
  explicit Counting(Communicator& real) : Communicator(real.rank(), real.size()), real_(real) {}

  Pending AllReduce(const at::Tensor& tensor) override {
    reductions += tensor.dim() > 0 ? 1 : 0;
    return real_.AllReduce(tensor);
  }
  Pending ReduceScatter(const at::Tensor& part, const at::Tensor& whole) override {
    ++reductions;
    return real_.ReduceScatter(part, whole);
  }
  Pending Broadcast(const at::Tensor& tensor, int root) override {
    return real_.Broadcast(tensor, root);
  }
  Pending AllGather(const at::Tensor& whole, const at::Tensor& part) override {
    return real_.AllGather(whole, part);
  }
  MOCK_METHOD(Pending, AllToAll, (const at::Tensor&, const at::Tensor&, Shape, Shape), (override));
  MOCK_METHOD(Pending, Send, (const at::Tensor&, int), (override));
  MOCK_METHOD(Pending, Recv, (const at::Tensor&, int), (override));
  MOCK_METHOD(void, Abort, (), (override));

  int reductions = 0;

 private:
  Communicator& real_;
};

void ExpectFiveStepsMatch(const BucketOptions& buckets, int passes) {
  const NamedTensors expected = AfterFivePlainSteps();
  RunRanks({.dp = 2}, [&](Fabric& fabric) {
    const Network network(10 * fabric.rank());
    Counting group(fabric.Group(Axis::kData));
    DataParallel parallel(
        NamedState(network), group,
        {.buckets = buckets, .optimizer = {.rule = Sgd()}, .accumulation_steps = passes});
    for (int step = 0; step < 5; ++step) {
      group.reductions = 0;
      for (int pass = 0; pass < passes; ++pass) {
        EXPECT_EQ(group.reductions, 0);
        const auto mine = [&](const at::Tensor& all) {
          return all.chunk(2)[fabric.rank()].chunk(passes)[pass];
        };
        network.Loss(mine(Noise({8, 4}, 100 + step)), mine(Marked())).div(passes).backward();
      }
      if (buckets.bytes == 0 && passes == 1 && fabric.rank() == 0) {
        EXPECT_EQ(group.reductions, 1) << "`rare` is ready, and should not wait for the step";
      }
      parallel.Step(kRate);
      EXPECT_EQ(group.reductions, buckets.bytes == 0 ? 3 : 1);
    }
    for (size_t i = 0; const auto& [name, tensor] : NamedState(network)) {
      EXPECT_TRUE(IsClose(tensor, expected[i++].second, 1e-12)) << name;
    }
  });
}

TEST(DataParallel, InBuckets) { ExpectFiveStepsMatch({}, 1); }
TEST(DataParallel, ParameterByParameter) { ExpectFiveStepsMatch({.bytes = 0}, 1); }
TEST(DataParallel, WithAccumulation) { ExpectFiveStepsMatch({.bytes = 0}, 2); }
TEST(DataParallel, WithZero) { ExpectFiveStepsMatch({.shard_updates = true}, 2); }

TEST(DataParallel, RefusesAnUnannouncedBackwardPass) {
  const Network network(0);
  const std::unique_ptr<Communicator> solo = NewSoloCommunicator();
  const DataParallel parallel(NamedState(network), *solo, {});
  const auto pass = [&] { network.Loss(Noise({8, 4}, 0), Marked()).backward(); };
  pass();
  EXPECT_THAT(pass,
              ::testing::ThrowsMessage<std::exception>(::testing::HasSubstr("accumulation_steps")));
}

}  // namespace
}  // namespace lockstep
