#include "worker/kernels/emulator/emulator.h"

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/fixedsize_stack.hpp>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

namespace lockstep::emulator {
namespace {

namespace context = ::boost::context;

constexpr unsigned kWarp = 32;
constexpr unsigned kMostThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;

enum class Stop : uint8_t { kFinished, kBarrier, kExchange };

// The fibers are kept from one block to the next, since making them costs more than most kernels.
class Processor {
 public:
  ~Processor() { EndFibers(); }

  void RunBlock(unsigned threads, absl::FunctionRef<void()> kernel) {
    kernel_.emplace(kernel);
    while (fibers_.size() < threads) AddFiber();
    const unsigned warps = threads / kWarp;
    for (unsigned waiting = warps; waiting > 0;) {
      waiting = 0;
      for (unsigned i = 0; i < warps; ++i) waiting += RunWarp(InOrder(i, warps)) == Stop::kBarrier;
      if (waiting % warps != 0) Refuse("only some warps of a block reached a barrier");
    }
  }

  void Pause(Stop stop) {
    if (closing_) return;
    stops_[Current().thread.x] = stop;
    scheduler_ = std::move(scheduler_).resume();
  }

  double Exchange(double x, int mask) {
    const unsigned lane = Current().thread.x % kWarp;
    offered_[lane] = x;
    Pause(Stop::kExchange);
    return exchanged_[lane ^ mask];
  }

 private:
  static unsigned InOrder(unsigned i, unsigned count) {
    return Current().options.backwards ? count - 1 - i : i;
  }

  void AddFiber() {
    fibers_.emplace_back(std::allocator_arg, context::fixedsize_stack(kStackBytes),
                         [this](context::fiber&& scheduler) {
                           scheduler_ = std::move(scheduler);
                           while (!closing_) {
                             (*kernel_)();
                             Pause(Stop::kFinished);
                           }
                           return std::move(scheduler_);
                         });
  }

  // Each runs to the end of its kernel. Destroying one would unwind it with an exception, which the
  // address sanitizer cannot follow.
  void EndFibers() {
    closing_ = true;
    for (unsigned i = 0; i < fibers_.size(); ++i) Resume(i);
    fibers_.clear();
    closing_ = false;
  }

  void Resume(unsigned thread) {
    Current().thread.x = thread;
    fibers_[thread] = std::move(fibers_[thread]).resume();
  }

  Stop RunWarp(unsigned warp) {
    const Stop* const stops = &stops_[warp * kWarp];
    do {
      exchanged_ = offered_;
      for (unsigned i = 0; i < kWarp; ++i) Resume(warp * kWarp + InOrder(i, kWarp));
      if (std::count(stops, stops + kWarp, *stops) != kWarp) {
        Refuse("only some lanes of a warp reached a barrier or a shuffle");
      }
    } while (*stops == Stop::kExchange);
    return *stops;
  }

  [[noreturn]] void Refuse(const char* why) {
    EndFibers();
    throw std::logic_error(why);
  }

  std::vector<context::fiber> fibers_;
  context::fiber scheduler_;
  std::optional<absl::FunctionRef<void()>> kernel_;
  std::array<Stop, kMostThreads> stops_{};
  std::array<double, kWarp> offered_{};
  std::array<double, kWarp> exchanged_{};
  bool closing_ = false;
};

Processor& ThisProcessor() {
  thread_local Processor processor;
  return processor;
}

}  // namespace

void RunGrid(Extent grid, unsigned threads, absl::FunctionRef<void()> kernel) {
  if (threads == 0 || threads > kMostThreads || threads % kWarp != 0 || grid.x == 0 ||
      grid.x > INT32_MAX || grid.y == 0 || grid.y > UINT16_MAX) {
    throw std::logic_error("a launch needs whole warps, and sizes that a GPU accepts");
  }
  State& state = Current();
  if (state.options.observer != nullptr) state.options.observer->OnLaunch();
  state.grid = grid;
  state.threads = threads;
  const int64_t all = int64_t{grid.x} * grid.y;
  const int64_t count = std::min<int64_t>(grid.x, state.options.most_blocks) * grid.y;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t block = state.options.backwards ? all - 1 - i : all - count + i;
    state.block = {static_cast<unsigned>(block / grid.y), static_cast<unsigned>(block % grid.y)};
    ThisProcessor().RunBlock(threads, kernel);
  }
}

double ExchangeInWarp(double x, int mask) { return ThisProcessor().Exchange(x, mask); }

void Barrier() { ThisProcessor().Pause(Stop::kBarrier); }

}  // namespace lockstep::emulator
