// Saving from and loading to an accelerator, played by host memory. Its streams put off all work
// until somebody waits for it, so a missing wait gives a wrong value.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <array>
#include <cstring>
#include <functional>
#include <future>
#include <utility>
#include <vector>

#include "tests/support/status_matchers.h"
#include "tests/unit/checkpoint/test_run.h"
#include "worker/checkpoint/loader.h"
#include "worker/checkpoint/saver.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;

constexpr at::DeviceType kType = at::kPrivateUse1;
constexpr c10::StreamId kTraining = 0;
constexpr c10::StreamId kSide = 1;

struct Queue {
  void RunUpTo(size_t end) {
    while (done < end) work[done++]();
  }
  void Run() { RunUpTo(work.size()); }

  std::vector<std::function<void()>> work;
  size_t done = 0;
};

class Accelerator final : public c10::impl::DeviceGuardImplInterface,
                          public at::PrivateUse1HooksInterface {
 public:
  // Torch keeps its backends for the life of the process.
  static Accelerator& Get() {
    static Accelerator* const accelerator = [] {
      auto* made = new Accelerator();
      c10::register_privateuse1_backend("lazy");
      at::RegisterPrivateUse1HooksInterface(made);
      c10::impl::DeviceGuardImplRegistrar(kType, made);  // NOLINT(bugprone-unused-raii)
      return made;
    }();
    return *accelerator;
  }

  at::DeviceType type() const override { return kType; }
  at::Device getDevice() const override { return {kType, 0}; }
  at::Device exchangeDevice(at::Device device) const override { return device; }
  void setDevice(at::Device /*device*/) const override {}
  void uncheckedSetDevice(at::Device /*device*/) const noexcept override {}
  at::DeviceIndex deviceCount() const noexcept override { return 1; }

  c10::Stream getStream(at::Device /*device*/) const override { return StreamOf(current); }
  c10::Stream getStreamFromGlobalPool(at::Device /*device*/, bool /*urgent*/) const override {
    return StreamOf(kSide);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return StreamOf(std::exchange(current, stream.id()));
  }

  void record(void** event, const c10::Stream& stream, at::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    Queue& queue = queues[stream.id()];
    *event = new Wait([&queue, end = queue.work.size()] { queue.RunUpTo(end); });
  }
  void block(void* event, const c10::Stream& stream) const override {
    queues[stream.id()].work.push_back(*static_cast<Wait*>(event));
  }
  void synchronizeEvent(void* event) const override {
    writer_may_go.wait_for(std::chrono::minutes(1));
    (*static_cast<Wait*>(event))();
  }
  void destroyEvent(void* event, at::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Wait*>(event);
  }

  bool hasPrimaryContext(at::DeviceIndex /*index*/) const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }

  mutable std::array<Queue, 2> queues;
  mutable c10::StreamId current = kTraining;
  std::future<void> writer_may_go;

 private:
  using Wait = std::function<void()>;

  c10::Stream StreamOf(c10::StreamId id) const {
    return c10::Stream(c10::Stream::UNSAFE, getDevice(), id);
  }
};

at::Tensor CopyFrom(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  Queue& queue = Accelerator::Get().queues[Accelerator::Get().current];
  queue.work.emplace_back([=] { std::memcpy(to.data_ptr(), from.data_ptr(), to.nbytes()); });
  if (!non_blocking) queue.Run();
  return to;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_copy_from", &CopyFrom);
  library.impl("view", &at::native::view);
  library.impl("as_strided", &at::native::as_strided_tensorimpl);
}

// The parameter: whether the next update runs before the writer starts, or after it has finished.
class StreamsTest : public testing::TestWithParam<bool> {};

TEST_P(StreamsTest, TheSnapshotFallsBetweenTwoUpdates) {
  Accelerator& accelerator = Accelerator::Get();
  accelerator.queues = {};
  std::promise<void> go;
  accelerator.writer_may_go = go.get_future();
  Queue& training = accelerator.queues[kTraining];
  std::array<float, 2> weights = {0, 0};
  const at::Device device = accelerator.getDevice();
  const std::vector<StateEntry> entries = {
      {ShardSpec::Whole("w", {2}),
       at::for_blob(weights.data(), {2}).options(device).target_device(device).make_tensor()}};
  const auto directory = CheckpointDirectory::Claim(NewFolder(), "job").value();
  std::vector<v1::SaveResult> results;
  CheckpointSaver saver({directory->path(), "job"});

  training.work.emplace_back([&] { weights = {1, 2}; });
  saver.Save(1, 0, entries, [&](const v1::SaveResult& result) { results.push_back(result); });
  EXPECT_THAT(weights, ElementsAre(0, 0)) << "the host waited for the device";
  EXPECT_EQ(accelerator.current, kTraining);
  EXPECT_EQ(accelerator.queues[kSide].work.size(), 2) << "a wait and a copy";
  if (GetParam()) training.Run();
  EXPECT_EQ(accelerator.queues[kSide].done, 0) << "the next forward pass waits for the copy";
  saver.OrderAfterSnapshot();
  EXPECT_EQ(accelerator.queues[kSide].done, 0) << "the host waited for the copy";
  training.work.emplace_back([&] { weights = {3, 4}; });
  if (GetParam()) training.Run();
  go.set_value();
  saver.Wait();

  ASSERT_OK_AND_ASSIGN(const std::string folder, directory->Commit({}, results));
  ASSERT_OK_AND_ASSIGN(CheckpointReader reader, CheckpointReader::Open(folder));
  ASSERT_OK(LoadState(reader, entries));
  EXPECT_THAT(weights, ElementsAre(1, 2));
}

INSTANTIATE_TEST_SUITE_P(EitherOrder, StreamsTest, testing::Bool());

}  // namespace
}  // namespace lockstep
