#include "worker/comm/shared/members.h"

#include <algorithm>
#include <cerrno>

namespace lockstep {
namespace {

constexpr size_t kPage = 4096;

// A pipeline's activation should fit a ring, so that its sender need not come back for the rest.
// A rank has few such peers, whereas a collective touches its rings to all.
size_t Capacity(Lane lane, int size) {
  constexpr size_t kMost = size_t{1} << 20;
  if (lane == Lane::kDirect) return kMost;
  return std::max(kMost / (size - 1) / kPage, size_t{4}) * kPage;
}

size_t Pairs(int size) { return static_cast<size_t>(size) * size; }

size_t HeaderBytes(int size) {
  const size_t bytes = size * sizeof(Member) + 2 * Pairs(size) * sizeof(Ring::Counters);
  return (bytes + kPage - 1) / kPage * kPage;
}

}  // namespace

void Member::Enter() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&alive_, &attributes);
  pthread_mutexattr_destroy(&attributes);
  pthread_mutex_lock(&alive_);
  State arriving = State::kArriving;
  state_.compare_exchange_strong(arriving, State::kPresent);
}

void Member::Exit() {
  Leave();
  pthread_mutex_unlock(&alive_);
}

void Member::Leave() { state_ = State::kLeft; }

Member::State Member::Check() {
  if (state_ != State::kPresent) return state_;
  const int result = pthread_mutex_trylock(&alive_);
  if (result == EOWNERDEAD) state_ = State::kDead;
  if (result == EOWNERDEAD || result == 0) pthread_mutex_unlock(&alive_);
  return state_;
}

size_t Members::SegmentBytes(int size) {
  return HeaderBytes(size) +
         Pairs(size) * (Capacity(Lane::kCollective, size) + Capacity(Lane::kDirect, size));
}

Member& Members::operator[](int rank) const {
  return reinterpret_cast<Member*>(segment_.get())[rank];
}

Ring Members::RingOf(Lane lane, int from, int to) const {
  const size_t pair = static_cast<size_t>(from) * size_ + to;
  const size_t before = lane == Lane::kDirect ? Pairs(size_) : 0;
  auto* counters = reinterpret_cast<Ring::Counters*>(segment_.get() + size_ * sizeof(Member));
  std::byte* rings =
      segment_.get() + HeaderBytes(size_) + before * Capacity(Lane::kCollective, size_);
  const size_t capacity = Capacity(lane, size_);
  return {counters[before + pair], {rings + pair * capacity, capacity}};
}

}  // namespace lockstep
