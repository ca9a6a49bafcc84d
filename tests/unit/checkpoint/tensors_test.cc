// Saving and loading torch's tensors, and what Python's safetensors makes of the files.
#include <ATen/ops/arange.h>
#include <ATen/ops/equal.h>
#include <ATen/ops/zeros.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <future>
#include <map>

#include "tests/support/status_matchers.h"
#include "tests/unit/checkpoint/faulty_file_system.h"
#include "tests/unit/checkpoint/test_run.h"
#include "worker/checkpoint/loader.h"
#include "worker/checkpoint/saver.h"

namespace lockstep {
namespace {

using ::testing::HasSubstr;
using Entries = std::vector<StateEntry>;

// No two neighbours are equal, and few values survive rounding to a narrower type.
at::Tensor Values(const Shape& shape, at::ScalarType type) {
  return at::arange(NumElements(shape), at::kFloat).remainder(251).mul(1.37).view(shape).to(type);
}

StateEntry Piece(const std::string& name, const at::Tensor& whole, const Box& box) {
  at::Tensor part = whole;
  for (int i = 0; i < std::ssize(box); ++i) part = part.narrow(i, box[i].begin, box[i].size());
  return {{name, whole.sizes().vec(), box}, part.contiguous()};
}

StateEntry Whole(const std::string& name, const at::Tensor& whole) {
  return Piece(name, whole, WholeBox(whole.sizes().vec()));
}

class TensorsTest : public testing::Test {
 protected:
  v1::SaveResult SaveRank(const Entries& entries, int rank = 0) {
    v1::SaveResult result;
    CheckpointSaver({directory_->path(), "job", 1, rank}, files_)
        .Save(5, 80, entries, [&](const v1::SaveResult& done) { result = done; });
    return result;
  }

  std::string Commit(const std::vector<v1::SaveResult>& results) {
    return directory_->Commit({}, results).value();
  }

  // Two ranks, by columns and by flat ranges, and a third with nothing but an empty box.
  std::string SaveState() {
    std::array<Entries, 3> ranks;
    for (const auto& [name, tensor] : state_) {
      const Box whole = WholeBox(tensor.sizes().vec());
      for (int rank = 0; rank < 2; ++rank) {
        std::vector<Box> boxes = BoxesOfFlatRange(whole, EvenSplit(tensor.numel(), 2, rank));
        if (name.starts_with("model/")) boxes = {{whole[0], EvenSplit(tensor.size(1), 2, rank)}};
        for (const Box& box : boxes) ranks[rank].push_back(Piece(name, tensor, box));
      }
    }
    ranks[2].push_back(Piece("model/f16", state_["model/f16"], {{3, 3}, {0, 5}}));
    return Commit({SaveRank(ranks[0], 0), SaveRank(ranks[1], 1), SaveRank(ranks[2], 2)});
  }

  static void ExpectLoads(const std::string& folder, const StateEntry& expected) {
    ASSERT_OK_AND_ASSIGN(CheckpointReader reader, CheckpointReader::Open(folder));
    const at::Tensor tensor = at::zeros(expected.tensor.sizes(), expected.tensor.scalar_type());
    tensor.set_requires_grad(tensor.is_floating_point());
    ASSERT_OK(LoadState(reader, Entries{{expected.shard, tensor}}));
    EXPECT_TRUE(at::equal(tensor, expected.tensor)) << expected.shard.name;
  }

  FaultyFileSystem files_;
  std::unique_ptr<CheckpointDirectory> directory_ =
      CheckpointDirectory::Claim(NewFolder(), "job").value();
  std::map<std::string, at::Tensor> state_ = {
      {"model/bf16", Values({7, 5}, at::kBFloat16)},
      {"model/f16", Values({3, 5}, at::kHalf)},
      {"optimizer/f32", Values({5, 3, 7}, at::kFloat).set_requires_grad(true)},
      {"random/i64", Values({3, 2}, at::kLong).add(int64_t{1} << 60)},
      {"trainer/f64", Values({}, at::kDouble).add(0.1)}};
};

TEST_F(TensorsTest, EveryDtypeComesBackExactly) {
  const std::string folder = SaveState();
  for (const auto& [name, tensor] : state_) ExpectLoads(folder, Whole(name, tensor));
}

TEST_F(TensorsTest, ConvertsAmongFloatingPointTypesOnly) {
  const std::string folder = SaveState();
  for (const at::ScalarType type : {at::kDouble, at::kFloat, at::kBFloat16, at::kHalf}) {
    ExpectLoads(folder, Piece("model/bf16", state_["model/bf16"].to(type), {{2, 6}, {1, 4}}));
    ExpectLoads(folder, Whole("optimizer/f32", state_["optimizer/f32"].to(type)));
    ExpectLoads(folder, Whole("trainer/f64", state_["trainer/f64"].to(type)));
  }
  ASSERT_OK_AND_ASSIGN(CheckpointReader reader, CheckpointReader::Open(folder));
  EXPECT_THAT(LoadState(reader, Entries{Whole("random/i64", Values({3, 2}, at::kFloat))}),
              FailsWith(HasSubstr("stored as I64")));
  EXPECT_THAT(LoadState(reader, Entries{Whole("model/f16", Values({3, 6}, at::kFloat))}),
              FailsWith(HasSubstr("[3,5], not [3,6]")));
  EXPECT_TRUE(absl::IsNotFound(LoadState(reader, Entries{Whole("x", Values({1}, at::kFloat))})));
}

TEST_F(TensorsTest, StateLargerThanASlabOrTheStagingBuffer) {
  const at::Tensor big = Values({4100, 4099}, at::kFloat);
  const StateEntry after = Whole("after", Values({3}, at::kHalf));
  const std::string folder = Commit({SaveRank({after, Whole("big", big)})});
  ExpectLoads(folder, after);
  ExpectLoads(folder, Whole("big", big));
  ExpectLoads(folder, Piece("big", big.to(at::kBFloat16), {{3000, 4100}, {7, 2500}}));
}

TEST_F(TensorsTest, SaveReturnsBeforeTheWriteAndKeepsTheStateOfThatMoment) {
  const at::Tensor weights = Values({300, 300}, at::kFloat);
  std::vector<v1::SaveResult> results;
  std::promise<void> returned;
  {
    CheckpointSaver saver({directory_->path(), "a/../job", 1, 0});
    saver.Save(1, 16, Entries{Whole("w", weights)}, [&](const v1::SaveResult& result) {
      EXPECT_EQ(returned.get_future().wait_for(std::chrono::minutes(1)), std::future_status::ready);
      results.push_back(result);
    });
    returned.set_value();
    for (int step = 2; step <= 4; ++step) {
      weights.mul_(2);
      saver.Save(step, int64_t{16} * step, Entries{Whole("w", weights)},
                 [&](const v1::SaveResult& result) { results.push_back(result); });
    }
    weights.zero_();
  }
  ASSERT_EQ(results.size(), 4);
  for (int i = 0; i < 4; ++i) {
    EXPECT_EQ(results[i].samples(), 16 * (i + 1));
    ExpectLoads(Commit({results[i]}), Whole("w", Values({300, 300}, at::kFloat).mul(1 << i)));
  }
}

TEST_F(TensorsTest, ErrorsComeBackInTheResultAndLeaveNoFile) {
  const at::Tensor tensor = Values({4, 4}, at::kFloat);
  const ShardSpec shard = ShardSpec::Whole("w", {4, 4});
  EXPECT_THAT(SaveRank({{shard, tensor.t()}}).error(), HasSubstr("w needs a contiguous tensor"));
  EXPECT_THAT(SaveRank({{shard, tensor[0]}}).error(), HasSubstr("of 16 elements"));
  EXPECT_THAT(SaveRank({{shard, tensor.to(at::kBool)}}).error(), HasSubstr("Bool"));
  files_.FailAfter(2, ENOSPC);
  const v1::SaveResult full = SaveRank({{shard, tensor}});
  EXPECT_EQ(full.step(), 5);
  EXPECT_THAT(full.error(), HasSubstr("No space left"));
  EXPECT_THAT(ListFolder(StepFolder(directory_->path(), 5)).value(), testing::IsEmpty());
}

TEST_F(TensorsTest, PythonReassemblesTheShardsAndWeReadWhatItWrites) {
  const char* peer = std::getenv("LOCKSTEP_PEER_ENV");  // NOLINT(concurrency-mt-unsafe)
  ASSERT_NE(peer, nullptr) << "run this test with ./dev test";
  std::string python = std::string(peer) + "/bin/python";
  std::string script = "tests/unit/checkpoint/reassemble.py";
  std::string folder = SaveState();
  std::string output = NewFolder() + "/whole.safetensors";
  const std::array<char*, 5> argv = {python.data(), script.data(), folder.data(), output.data()};
  pid_t child = 0;
  ASSERT_EQ(posix_spawn(&child, argv[0], nullptr, nullptr, argv.data(), environ), 0) << python;
  int status = -1;
  waitpid(child, &status, 0);
  ASSERT_EQ(status, 0);

  ASSERT_OK_AND_ASSIGN(const InputFile file, InputFile::Open(output));
  ASSERT_OK_AND_ASSIGN(const std::string bytes, ReadSafetensorsHeader(file));
  ASSERT_OK_AND_ASSIGN(const SafetensorsHeader header,
                       ParseSafetensorsHeader(bytes, file.size() - std::ssize(bytes)));
  ASSERT_EQ(header.tensors.size(), state_.size());
  for (const SafetensorsTensor& stored : header.tensors) {
    const at::Tensor& expected = state_.at(stored.name);
    ASSERT_EQ(ScalarTypeOf(stored.dtype), expected.scalar_type());
    const at::Tensor tensor = at::zeros(stored.shape, expected.scalar_type());
    ASSERT_OK(file.ReadAt(std::ssize(bytes) + stored.bytes.begin,
                          {static_cast<char*>(tensor.data_ptr()), tensor.nbytes()}));
    EXPECT_TRUE(at::equal(tensor, expected)) << stored.name;
  }
}

}  // namespace
}  // namespace lockstep
