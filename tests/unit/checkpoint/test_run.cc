#include "tests/unit/checkpoint/test_run.h"

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "common/base/hash.h"
#include "common/base/status_macros.h"
#include "common/checkpoint/manifest.h"
#include "gtest/gtest.h"

namespace lockstep {

std::string Slurp(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

void Spit(const std::string& path, const std::string& bytes) {
  // ext4 flushes a file that is truncated and rewritten, which would make the fuzzers slow.
  std::remove(path.c_str());
  std::ofstream(path, std::ios::binary) << bytes;
}

void FlipBit(const std::string& path, int64_t offset) {
  std::fstream file(path, std::ios::binary | std::ios::in | std::ios::out);
  const std::ios::seekdir origin = offset < 0 ? std::ios::end : std::ios::beg;
  const int byte = file.seekg(offset, origin).get();
  file.seekp(offset, origin).put(static_cast<char>(byte ^ 1));
}

std::string ExpectedBytes(const ShardPiece& piece, int step) {
  const ShardSpec& shard = piece.shard;
  const uint64_t key = Hash(step, shard.name);
  const int64_t width = ElementSize(piece.dtype).value_or(0);
  std::string bytes;
  for (int64_t local = 0, size = shard.size(); local < size; ++local) {
    int64_t global = 0;
    int64_t stride = 1;
    int64_t rest = local;
    for (size_t i = shard.box.size(); i-- > 0;) {
      const Range range = shard.box[i];
      global += (range.begin + rest % range.size()) * stride;
      rest /= range.size();
      stride *= shard.global_shape[i];
    }
    const uint64_t value = Hash(key, global);
    bytes.append(reinterpret_cast<const char*>(&value), width);
  }
  return bytes;
}

RankPieces SmallState() {
  RankPieces ranks(3);
  for (int rank = 0; rank < 2; ++rank) {
    ranks[rank].push_back({ShardSpec::Slice("model/w", {5, 3}, 0, EvenSplit(5, 2, rank)), "BF16"});
    for (const Box& box : BoxesOfFlatRange(WholeBox({5, 3}), EvenSplit(15, 2, rank))) {
      ranks[rank].push_back({{"optimizer/m/w", {5, 3}, box}, "F32"});
    }
    ranks[rank].push_back({ShardSpec::Slice("random/x", {2, 2}, 0, {rank, rank + 1}), "I64"});
  }
  ranks[1].push_back({ShardSpec::Whole("trainer/scale", {}), "F64"});
  return ranks;
}

std::vector<v1::SaveResult> WriteShards(const std::string& directory, int step,
                                        const RankPieces& ranks, int attempt, FileSystem& files) {
  std::vector<v1::SaveResult> results;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const ShardPlan plan = PlanShard(ranks[rank]).value();
    std::string data(plan.contents.data_size, '\0');
    for (size_t i = 0; i < plan.pieces.size(); ++i) {
      data.replace(plan.pieces[i].begin, plan.pieces[i].size(),
                   ExpectedBytes(ranks[rank][i], step));
    }
    const std::vector<std::string_view> segments = {data};
    const absl::StatusOr<v1::ShardFile> file = WriteShard(
        StepFolder(directory, step), {"job", attempt, rank}, plan.contents, segments, files);
    v1::SaveResult& result = results.emplace_back();
    result.set_step(step);
    result.set_samples(int64_t{16} * step);
    if (file.ok()) {
      *result.mutable_file() = *file;
    } else {
      result.set_error(file.status().message());
    }
  }
  return results;
}

absl::StatusOr<std::string> SaveStep(CheckpointDirectory& directory, int step,
                                     const RankPieces& ranks, int attempt, FileSystem& files) {
  v1::JobSpec job;
  job.set_name("small");
  job.mutable_parallelism()->set_dp(static_cast<int>(ranks.size()));
  return directory.Commit(job, WriteShards(directory.path(), step, ranks, attempt, files));
}

absl::Status CheckPiece(CheckpointReader& reader, const ShardPiece& piece) {
  const std::string expected = ExpectedBytes(piece, reader.manifest().step());
  std::string bytes(expected.size(), '\0');
  RETURN_IF_ERROR(reader.Read(piece.shard, bytes));
  return bytes == expected ? absl::OkStatus() : absl::InternalError(piece.shard.name + " differs");
}

absl::Status CheckLoads(const std::string& folder) {
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(folder));
  if (reader.manifest().tensors().empty()) return absl::InternalError("no tensors");
  for (const v1::CheckpointTensor& tensor : reader.manifest().tensors()) {
    RETURN_IF_ERROR(
        CheckPiece(reader, {ShardSpec::Whole(tensor.name(), ShapeOf(tensor)), tensor.dtype()}));
  }
  return reader.Verify();
}

std::string ShardPath(const std::string& folder, int rank) {
  return JoinPath(folder, ReadManifest(folder).value().files(rank).name());
}

}  // namespace lockstep
