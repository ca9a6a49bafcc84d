// One rank of the checkpoint benchmark. checkpoint.py sends it commands, a line each, and times the
// answers; checkpoint_peer.py takes the same commands.
//
// Usage: checkpoint_bench DIRECTORY RANK
#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/equal.h>
#include <ATen/ops/zeros.h>

#include <chrono>
#include <cstring>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/checkpoint/directory.h"
#include "common/checkpoint/names.h"
#include "worker/checkpoint/loader.h"
#include "worker/checkpoint/saver.h"

namespace lockstep {
namespace {

constexpr int kRanks = 2;

template <typename Function>
double Seconds(const Function& function) {
  const auto start = std::chrono::steady_clock::now();
  function();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

at::Tensor Values(const Shape& shape) {
  return at::arange(NumElements(shape), at::kLong).to(at::kFloat).view(shape);
}

class Rank {
 public:
  Rank(const std::string& path, int rank)
      : path_(path), rank_(rank), saver_({path, "bench", 1, rank}) {}

  absl::StatusOr<std::string> Run(const std::string& line) {
    std::istringstream words(line);
    std::string command;
    words >> command;
    if (command == "tensor") return AddTensor(words);
    if (command == "copy") return Copy();
    if (command == "commit") return Commit(words);
    if (command == "check") return Check();
    int step = 0;
    words >> step;
    if (command == "save") return Save(step);
    if (command == "load") return Load(step);
    return absl::InvalidArgumentError("unknown command: " + line);
  }

 private:
  // NAME DIMENSION STAGE SIZE...: saved split along DIMENSION, and loaded whole by rank STAGE.
  std::string AddTensor(std::istream& words) {
    std::string name;
    int dimension = 0;
    int stage = 0;
    Shape shape;
    words >> name >> dimension >> stage;
    for (int64_t size = 0; words >> size;) shape.push_back(size);
    const Range range = EvenSplit(shape[dimension], kRanks, rank_);
    const at::Tensor part = Values(shape).narrow(dimension, range.begin, range.size());
    saved_.push_back({ShardSpec::Slice(name, shape, dimension, range),
                      part.clone(at::MemoryFormat::Contiguous)});
    if (stage == rank_) loaded_.push_back({ShardSpec::Whole(name, shape), at::zeros(shape)});
    return "ok";
  }

  // The seconds for one memcpy of the state's size, between buffers that are already in memory.
  std::string Copy() const {
    size_t size = 0;
    for (const StateEntry& entry : saved_) size += entry.tensor.nbytes();
    const std::string from(size, 'a');
    std::string to(size, 'b');
    return absl::StrCat(Seconds([&] { std::memcpy(to.data(), from.data(), size); }));
  }

  // The seconds that training would stall, and the result for `commit`.
  std::string Save(int step) {
    v1::SaveResult result;
    const double stall = Seconds(
        [&] { saver_.Save(step, 0, saved_, [&](const v1::SaveResult& done) { result = done; }); });
    saver_.Wait();
    return absl::StrCat(stall, " ", absl::Base64Escape(result.SerializeAsString()));
  }

  absl::StatusOr<std::string> Commit(std::istream& words) {
    std::vector<v1::SaveResult> results;
    for (std::string word, bytes; words >> word;) {
      if (!absl::Base64Unescape(word, &bytes) || !results.emplace_back().ParseFromString(bytes)) {
        return absl::InvalidArgumentError("not a save's result: " + word);
      }
    }
    if (!directory_) {
      ASSIGN_OR_RETURN(directory_, CheckpointDirectory::Claim(path_, "bench"));
    }
    return directory_->Commit({}, results);
  }

  absl::StatusOr<std::string> Load(int step) const {
    ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(StepFolder(path_, step)));
    RETURN_IF_ERROR(LoadState(reader, loaded_));
    return "ok";
  }

  absl::StatusOr<std::string> Check() const {
    for (const StateEntry& entry : loaded_) {
      if (!at::equal(entry.tensor, Values(entry.shard.global_shape))) {
        return absl::InternalError(entry.shard.name + " did not load as it was saved");
      }
    }
    return "ok";
  }

  std::string path_;
  int rank_;
  CheckpointSaver saver_;
  std::unique_ptr<CheckpointDirectory> directory_;
  std::vector<StateEntry> saved_;
  std::vector<StateEntry> loaded_;
};

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "Usage: checkpoint_bench DIRECTORY RANK\n";
    return 2;
  }
  at::set_num_threads(1);
  lockstep::Rank rank(argv[1], std::stoi(argv[2]));
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<std::string> answer = rank.Run(line);
    if (!answer.ok()) {
      std::cerr << answer.status() << "\n";
      return 1;
    }
    std::cout << *answer << "\n" << std::flush;
  }
  return 0;
}
