#include "controller/core/health.h"

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/log.h"
#include "controller/core/history.h"

namespace lockstep {
namespace {

constexpr size_t kMaxOperationBytes = 200;
constexpr size_t kNamedRanks = 3;
constexpr size_t kListedRanks = 8;

// A straggler is this many times as busy as the other ranks of its stage. Stages differ by design,
// so a rank that is alone in its own needs to stand out further.
constexpr double kStragglerFactor = 1.5;
constexpr double kLoneStragglerFactor = 2.5;
// Lest a rank at the threshold change its health at every step.
constexpr double kRecoveredShare = 0.85;
// A smaller difference is the operating system's noise.
constexpr double kNoiseSeconds = 0.02;

double LowerMedian(std::vector<double>& values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

std::string ListWaiting(std::span<const int> ranks, bool alone) {
  const size_t listed = std::min(ranks.size(), kListedRanks);
  const bool one = ranks.size() == 1;
  std::string text =
      absl::StrCat(one ? "rank " : "ranks ", absl::StrJoin(ranks.first(listed), ", "));
  if (listed < ranks.size()) absl::StrAppend(&text, " and ", ranks.size() - listed, " more");
  return absl::StrCat(text, alone ? "" : " only", one ? " waits" : " wait");
}

}  // namespace

Health::Health(RankTable& table, absl::Duration silence, absl::Time now)
    : table_(table),
      silence_(silence),
      ranks_(table.size(), {.heard = now, .operation_began = now}) {}

void Health::Hear(int rank, const v1::AttemptReport& attempt, bool draining, absl::Time now) {
  Signs& signs = ranks_[rank];
  const double frozen = attempt.activity().frozen_seconds();
  signs.frozen = absl::Seconds(frozen > 0 ? frozen : 0);
  signs.heard = now - signs.frozen;
  signs.driver_blocked = attempt.driver_blocked();
  signs.failed = attempt.has_failure();
  signs.draining = draining;
  if (!attempt.has_activity()) return;
  signs.activity = attempt.activity();
  if (const double seconds = attempt.activity().seconds(); seconds >= 0) {
    signs.operation_began = now - absl::Seconds(seconds);
  }
}

bool Health::Assess(const Progress& progress, bool overdue, absl::Time now) {
  Verdicts verdicts(ranks_.size(), v1::Rank::HEALTHY);
  FindStragglers(progress, verdicts);
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    if (ranks_[rank].draining) verdicts[rank] = v1::Rank::DRAINING;
    if (now - ranks_[rank].heard >= silence_) {
      verdicts[rank] = v1::Rank::SILENT;
    }
  }
  if (overdue) FindWhoIsBehind(progress, verdicts);

  bool changed = overdue;  // Activities age.
  for (int rank = 0; rank < table_.size(); ++rank) {
    v1::Rank& row = table_[rank];
    changed |= row.health() != verdicts[rank];
    row.set_health(verdicts[rank]);
    row.set_busy_seconds(progress.BusySecondsOf(rank));
    row.clear_activity();
    const std::optional<v1::Activity>& activity = ranks_[rank].activity;
    if (!activity || !(overdue || verdicts[rank] == v1::Rank::SILENT)) continue;
    *row.mutable_activity() = *activity;
    row.mutable_activity()->set_operation(Printable(activity->operation(), kMaxOperationBytes));
  }
  const std::string before = std::exchange(summary_, Summarize(verdicts));
  return changed || before != summary_;
}

void Health::FindWhoIsBehind(const Progress& progress, Verdicts& verdicts) const {
  bool found = false;
  for (size_t rank = 0; rank < ranks_.size(); ++rank) {
    const Signs& signs = ranks_[rank];
    if (verdicts[rank] != v1::Rank::SILENT) {
      const bool works =
          signs.activity && !signs.activity->waiting() && !signs.failed && !signs.driver_blocked;
      verdicts[rank] = works ? v1::Rank::BEHIND : v1::Rank::WAITING;
    }
    found |= verdicts[rank] != v1::Rank::WAITING;
  }
  if (found) return;
  // A driver also blocks while a kernel waits for a peer, so it counts only without another cause,
  // and first for the ranks that were last seen at work.
  for (const bool also_waiting : {false, true}) {
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      const Signs& signs = ranks_[rank];
      if (!signs.driver_blocked || (!also_waiting && signs.activity && signs.activity->waiting()))
        continue;
      verdicts[rank] = v1::Rank::BEHIND;
      found = true;
    }
    if (found) return;
  }
  // All say that they wait, as when a link is cut or a device hangs. Some may still have done less.
  const std::vector<int> laggards = progress.Laggards();
  if (laggards.size() == ranks_.size() && ranks_.size() > 1) return;
  for (const int rank : laggards) verdicts[rank] = v1::Rank::BEHIND;
}

void Health::FindStragglers(const Progress& progress, Verdicts& verdicts) const {
  const bool lone = table_.size() == table_.rbegin()->pp() + 1;
  const auto group_of = [&](const v1::Rank& row) { return lone ? 0 : row.pp(); };
  std::map<int, std::vector<double>> groups;
  for (const v1::Rank& row : table_) {
    groups[group_of(row)].push_back(progress.BusySecondsOf(row.rank()));
  }
  std::map<int, double> usual;
  for (auto& [group, seconds] : groups) usual[group] = LowerMedian(seconds);
  for (const v1::Rank& row : table_) {
    const double peers = usual[group_of(row)];
    double limit =
        std::max(peers * (lone ? kLoneStragglerFactor : kStragglerFactor), peers + kNoiseSeconds);
    if (row.health() == v1::Rank::STRAGGLING) limit *= kRecoveredShare;
    if (peers > 0 && progress.BusySecondsOf(row.rank()) > std::max(limit, peers)) {
      verdicts[row.rank()] = v1::Rank::STRAGGLING;
    }
  }
}

std::string Health::Summarize(const Verdicts& verdicts) const {
  std::map<v1::Rank::Health, std::vector<int>> ranks;
  for (int rank = 0; rank < table_.size(); ++rank) ranks[verdicts[rank]].push_back(rank);
  std::vector<std::string> parts;
  const auto name = [&](v1::Rank::Health health, std::string_view word, std::string_view lead) {
    const std::vector<int>& found = ranks[health];
    for (const int rank : std::span(found).first(std::min(found.size(), kNamedRanks))) {
      const bool frozen = health == v1::Rank::SILENT && ranks_[rank].frozen > absl::ZeroDuration();
      parts.push_back(absl::StrCat(NameRank(table_[rank]), " is ", frozen ? "frozen" : word));
      const std::string where = Whereabouts(rank);
      if (!lead.empty() && !where.empty()) absl::StrAppend(&parts.back(), lead, where);
    }
    if (found.size() > kNamedRanks) {
      absl::StrAppend(&parts.back(), " (and ", found.size() - kNamedRanks, " more)");
    }
  };
  name(v1::Rank::SILENT, "silent", ", last heard of ");
  name(v1::Rank::BEHIND, "behind", ", ");
  name(v1::Rank::STRAGGLING, "straggling", "");
  if (const std::vector<int>& waiting = ranks[v1::Rank::WAITING]; !waiting.empty()) {
    const bool alone = parts.empty();
    parts.push_back(ListWaiting(waiting, alone));
    if (const std::string where = Whereabouts(waiting.front()); alone && !where.empty()) {
      absl::StrAppend(&parts.back(), " for one another, ", NameRank(table_[waiting.front()]), " ",
                      where);
    }
  }
  return absl::StrJoin(parts, "; ");
}

std::string Health::Whereabouts(int rank) const {
  const std::optional<v1::Activity>& activity = ranks_[rank].activity;
  if (!activity) return "";
  std::string text =
      activity->step() > 0 ? absl::StrCat("at step ", activity->step()) : "before its first step";
  if (!activity->operation().empty()) {
    absl::StrAppend(&text, " in ", Printable(activity->operation(), kMaxOperationBytes));
  }
  if (ranks_[rank].driver_blocked) absl::StrAppend(&text, ", with its device's driver blocked");
  return text;
}

std::optional<int> Health::FindFrozen(absl::Duration duration) const {
  const auto longest = std::ranges::max_element(ranks_, {}, &Signs::frozen);
  if (longest->frozen < duration) return std::nullopt;
  return static_cast<int>(longest - ranks_.begin());
}

absl::Time Health::OldestReport() const {
  return std::ranges::min_element(ranks_, {}, &Signs::heard)->heard;
}

absl::Time Health::OldestOperation() const {
  return std::ranges::min_element(ranks_, {}, &Signs::operation_began)->operation_began;
}

}  // namespace lockstep
