#include "worker/trainer/job_data.h"

#include <chrono>
#include <future>
#include <optional>
#include <stop_token>
#include <thread>
#include <utility>

#include "worker/comm/exchange.h"
#include "worker/trainer/errors.h"

namespace lockstep {
namespace {

constexpr auto kMeetingInterval = std::chrono::milliseconds(250);

}  // namespace

JobData OpenJobData(const v1::JobSpec& job, const TokenCacheSettings& cache, Fabric& fabric,
                    std::shared_ptr<const Dataset> training) {
  std::packaged_task<JobData(std::stop_token)> open([&](const std::stop_token& stop) {
    if (!training) training = OrThrow(Dataset::Open(job, Split::kTrain, cache, stop));
    return JobData{std::move(training),
                   OrThrow(Dataset::Open(job, Split::kValidation, cache, stop))};
  });
  std::future<JobData> opening = open.get_future();
  const std::jthread thread(std::move(open));

  std::optional<JobData> data;
  do {
    fabric.Begin("opening or tokenizing the data");
    // A rank that has its data waits in the meeting, for the slowest one.
    if (!data && opening.wait_for(kMeetingInterval) == std::future_status::ready) {
      data = opening.get();
    }
    if (!fabric.Healthy()) throw CommunicationError("the attempt ended while the data was opened");
  } while (OnAnyRank(fabric.Group(Axis::kWorld), fabric.device(), {!data}).front());
  fabric.Begin("loading");
  return *std::move(data);
}

}  // namespace lockstep
