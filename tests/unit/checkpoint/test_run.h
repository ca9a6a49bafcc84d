// A run's directory for tests, saved without torch. Every element's bytes are a function of the
// step, the tensor's name and the element's position, so any box of any layout can be checked.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/checkpoint/directory.h"
#include "common/checkpoint/reader.h"
#include "common/checkpoint/shard.h"
#include "tests/support/folder.h"

namespace lockstep {

using RankPieces = std::vector<std::vector<ShardPiece>>;

std::string Slurp(const std::string& path);
void Spit(const std::string& path, const std::string& bytes);
void FlipBit(const std::string& path, int64_t offset);

std::string ExpectedBytes(const ShardPiece& piece, int step);

// Three ranks: split rows, a split flat range, several dtypes, a scalar, and a rank with nothing.
RankPieces SmallState();

std::vector<v1::SaveResult> WriteShards(const std::string& directory, int step,
                                        const RankPieces& ranks, int attempt = 1,
                                        FileSystem& files = FileSystem::Local());

// Writes the shards and commits them.
absl::StatusOr<std::string> SaveStep(CheckpointDirectory& directory, int step,
                                     const RankPieces& ranks = SmallState(), int attempt = 1,
                                     FileSystem& files = FileSystem::Local());

// Internal if the bytes read are not the expected ones.
absl::Status CheckPiece(CheckpointReader& reader, const ShardPiece& piece);
// The same for every tensor of a checkpoint, whole.
absl::Status CheckLoads(const std::string& folder);

// The path of a rank's shard in a committed checkpoint.
std::string ShardPath(const std::string& folder, int rank);

}  // namespace lockstep
