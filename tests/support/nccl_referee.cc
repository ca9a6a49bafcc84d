#include "tests/support/nccl_referee.h"

#include <algorithm>
#include <chrono>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace lockstep {
namespace {

using Call = NcclReferee::Call;

constexpr std::chrono::minutes kDeadline{5};

std::vector<int> PartiesOf(const Call& call) {
  return call.transfer ? std::vector{call.transfer->first, call.transfer->second} : call.group;
}

std::string Describe(int rank, const Call& call) {
  const std::string where = !call.transfer ? "is in "
                            : call.transfer->first == rank
                                ? absl::StrCat("sends to rank ", call.transfer->second, " ")
                                : absl::StrCat("receives from rank ", call.transfer->first, " ");
  return absl::StrCat("rank ", rank, " ", where, call.signature, " in group {",
                      absl::StrJoin(call.group, ", "), "}");
}

}  // namespace

void NcclReferee::Issue(int rank, std::shared_ptr<Call> call) {
  const std::scoped_lock lock(mutex_);
  ranks_[rank].calls.push_back(std::move(call));
  Settle();
  ThrowViolation();
}

bool NcclReferee::AwaitMatch(const Call& call) {
  std::unique_lock lock(mutex_);
  const bool in_time = changed_.wait_for(lock, kDeadline, [&] {
    return call.matched || !violation_.empty() ||
           std::ranges::any_of(PartiesOf(call), [&](int rank) { return ranks_[rank].aborted; });
  });
  if (!in_time) violation_ = "no peer came for " + call.signature;
  ThrowViolation();
  return call.matched;
}

void NcclReferee::Check() {
  const std::scoped_lock lock(mutex_);
  ThrowViolation();
}

void NcclReferee::Finish(int rank) {
  const std::scoped_lock lock(mutex_);
  ranks_[rank].finished = true;
  Settle();
}

void NcclReferee::Abort(int rank) {
  const std::scoped_lock lock(mutex_);
  ranks_[rank].aborted = true;
  changed_.notify_all();
}

bool NcclReferee::IsNext(int rank, const Call& call) const {
  const auto& calls = ranks_[rank].calls;
  return !calls.empty() && calls.front()->group == call.group &&
         calls.front()->transfer == call.transfer;
}

bool NcclReferee::Match(int rank) {
  if (ranks_[rank].calls.empty()) return false;
  const std::vector<int> parties = PartiesOf(*ranks_[rank].calls.front());
  const auto next = [&](int party) -> Call& { return *ranks_[party].calls.front(); };
  if (!std::ranges::all_of(parties, [&](int party) { return IsNext(party, next(rank)); })) {
    return false;
  }
  for (size_t i = 0; i < parties.size(); ++i) {
    for (size_t j = 0; j < parties.size(); ++j) {
      const Call& one = next(parties[i]);
      const Call& other = next(parties[j]);
      if (one.signature == other.signature &&
          (one.given.empty() || one.given[j] == other.taken[i])) {
        continue;
      }
      violation_ = absl::StrCat("operations match by order alone, and these differ: ",
                                Describe(parties[i], one), "; ", Describe(parties[j], other));
      return false;
    }
  }
  for (const int party : parties) {
    next(party).matched = true;
    ranks_[party].calls.pop_front();
  }
  return true;
}

// Follows who waits for whom from the last rank of `path`.
bool NcclReferee::FindDeadlock(std::vector<int>& path) {
  const Rank& last = ranks_[path.back()];
  if (last.aborted || last.calls.empty()) return false;
  for (const int party : PartiesOf(*last.calls.front())) {
    const Rank& other = ranks_[party];
    if (other.aborted || IsNext(party, *last.calls.front())) continue;
    const bool gone = other.finished && other.calls.empty();
    if (gone || std::ranges::count(path, party) > 0) {
      violation_ = "deadlock";
      for (const int rank : path) {
        absl::StrAppend(&violation_, "; ", Describe(rank, *ranks_[rank].calls.front()));
      }
      if (gone) absl::StrAppend(&violation_, "; rank ", party, " has finished");
      return true;
    }
    path.push_back(party);
    if (FindDeadlock(path)) return true;
    path.pop_back();
  }
  return false;
}

void NcclReferee::Settle() {
  bool any = false;
  for (int rank = 0; rank < std::ssize(ranks_) && violation_.empty();) {
    const bool matched = Match(rank);
    any |= matched;
    rank = matched ? 0 : rank + 1;
  }
  for (int rank = 0; rank < std::ssize(ranks_) && violation_.empty(); ++rank) {
    std::vector<int> path = {rank};
    FindDeadlock(path);
  }
  if (any || !violation_.empty()) changed_.notify_all();
}

void NcclReferee::ThrowViolation() const {
  if (!violation_.empty()) throw NcclViolation(violation_);
}

}  // namespace lockstep
