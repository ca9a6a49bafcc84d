// Decides whether the ranks' operations would finish under NCCL, in its least forgiving setting.
//
// A rank's operations, of all its groups, run one after the other. One runs only when it is next on
// all the ranks that take part, so a send blocks, and meets whichever receive is next.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

// On GPUs this would have been a hang or wrong numbers.
class NcclViolation : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

// Thread-safe. Ranks are those of the world.
class NcclReferee {
 public:
  struct Call {
    std::vector<int> group;
    std::optional<std::pair<int, int>> transfer;  // From and to; none for a collective.
    std::string signature;                        // On which all parties must agree.
    // Of an all-to-all: the bytes for and from each member.
    std::vector<int64_t> given;
    std::vector<int64_t> taken;
    bool matched = false;
  };

  explicit NcclReferee(int ranks) : ranks_(ranks) {}

  // These three throw the first violation of any rank.
  void Issue(int rank, std::shared_ptr<Call> call);
  // Gives false if a party has aborted.
  bool AwaitMatch(const Call& call);
  void Check();

  // The rank will issue nothing more.
  void Finish(int rank);
  void Abort(int rank);

 private:
  struct Rank {
    std::deque<std::shared_ptr<Call>> calls;
    bool finished = false;
    bool aborted = false;
  };

  bool IsNext(int rank, const Call& call) const;
  bool Match(int rank);
  bool FindDeadlock(std::vector<int>& path);
  void Settle();
  void ThrowViolation() const;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Rank> ranks_;
  std::string violation_;
};

}  // namespace lockstep
