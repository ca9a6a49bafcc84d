// How a group's segment is laid out: a ring from each rank to each other, and who is still there.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "worker/comm/shared/ring.h"
#include "worker/comm/shared/segment.h"

namespace lockstep {

// Collectives and sends have rings of their own, since ranks may interleave them differently.
enum class Lane { kCollective, kDirect };

class Member {
 public:
  enum class State : uint32_t { kArriving, kPresent, kLeft, kDead };

  // One thread calls both. If it ends in between, the kernel marks the member as dead.
  void Enter();
  void Exit();

  // For good. Safe from any thread.
  void Leave();
  // From any process.
  State Check();

  Bell waiter;  // For a thread that waits for an operation.
  Bell helper;  // For the thread that moves bytes while none does.

 private:
  std::atomic<State> state_;
  pthread_mutex_t alive_;
};

class Members {
 public:
  // Changes with the layout or the messages, so that unlike programs do not share a segment.
  static constexpr int kVersion = 1;

  static size_t SegmentBytes(int size);

  Members(Segment segment, int size) : segment_(std::move(segment)), size_(size) {}

  int size() const { return size_; }
  Member& operator[](int rank) const;
  Ring RingOf(Lane lane, int from, int to) const;

 private:
  Segment segment_;
  int size_;
};

}  // namespace lockstep
