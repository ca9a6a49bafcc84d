#include "controller/server/pages.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "common/base/status_macros.h"
#include "google/protobuf/util/field_mask_util.h"

namespace lockstep {
namespace {

struct PageSizes {
  int usual = 0;
  int most = 0;
};

constexpr PageSizes kJobPages = {.usual = 100, .most = 1000};
constexpr PageSizes kMetricsPages = {.usual = 1000, .most = 10'000};
constexpr PageSizes kWorkerPages = {.usual = std::numeric_limits<int>::max(),
                                    .most = std::numeric_limits<int>::max()};

absl::StatusOr<int> PageSize(int asked, PageSizes sizes) {
  if (asked < 0) return absl::InvalidArgumentError("page_size: must not be negative");
  return asked == 0 ? sizes.usual : std::min(asked, sizes.most);
}

absl::Status UnknownTokenError() {
  return absl::InvalidArgumentError("page_token: unknown or expired");
}

// All but the large ones, which take too long even to copy and clear for a page of jobs.
google::protobuf::FieldMask SummaryFields() {
  google::protobuf::FieldMask mask;
  for (int i = 0; i < v1::Job::descriptor()->field_count(); ++i) {
    const google::protobuf::FieldDescriptor& field = *v1::Job::descriptor()->field(i);
    const bool list = field.is_repeated() && field.message_type() != nullptr;
    if (!list && field.number() != v1::Job::kSpecFieldNumber) mask.add_paths(field.name());
  }
  return mask;
}

}  // namespace

v1::Job WithMetrics(const Job& job, std::optional<int> step) {
  v1::Job result = job.record();
  const std::deque<v1::StepMetrics>& metrics = job.metrics();
  if (metrics.empty()) return result;
  const auto first = step ? std::ranges::upper_bound(metrics, *step, {}, &v1::StepMetrics::step)
                          : metrics.end() - 1;
  result.mutable_metrics()->Assign(first, metrics.end());
  return result;
}

// A page's token is the id of its first job.
absl::StatusOr<v1::ListJobsResponse> PageOfJobs(const Controller& controller,
                                                const v1::ListJobsRequest& request) {
  ASSIGN_OR_RETURN(const int size, PageSize(request.page_size(), kJobPages));
  const std::vector<const Job*> jobs = controller.Jobs();
  auto job = jobs.rbegin();
  if (!request.page_token().empty()) {
    job = std::find(jobs.rbegin(), jobs.rend(), controller.FindJob(request.page_token()));
    if (job == jobs.rend()) return UnknownTokenError();
  }
  const google::protobuf::FieldMask fields = SummaryFields();
  v1::ListJobsResponse response;
  for (; job != jobs.rend() && response.jobs_size() < size; ++job) {
    google::protobuf::util::FieldMaskUtil::MergeMessageTo((*job)->record(), fields, {},
                                                          response.add_jobs());
  }
  if (job != jobs.rend()) response.set_next_page_token((*job)->record().id());
  return response;
}

// A page's token is the id of its first worker.
absl::StatusOr<v1::ListWorkersResponse> PageOfWorkers(std::vector<v1::Worker> workers,
                                                      const v1::ListWorkersRequest& request) {
  ASSIGN_OR_RETURN(const int size, PageSize(request.page_size(), kWorkerPages));
  auto worker = workers.begin();
  if (!request.page_token().empty()) {
    worker = std::ranges::find(workers, request.page_token(), &v1::Worker::id);
    if (worker == workers.end()) return UnknownTokenError();
  }
  v1::ListWorkersResponse response;
  for (; worker != workers.end() && response.workers_size() < size; ++worker) {
    *response.add_workers() = std::move(*worker);
  }
  if (worker != workers.end()) response.set_next_page_token(worker->id());
  return response;
}

absl::StatusOr<v1::ListMetricsResponse> PageOfMetrics(const Job& job,
                                                      const v1::ListMetricsRequest& request) {
  ASSIGN_OR_RETURN(const int most, PageSize(request.page_size(), kMetricsPages));
  const std::deque<v1::StepMetrics>& metrics = job.metrics();
  const auto first =
      std::ranges::upper_bound(metrics, request.after_step(), {}, &v1::StepMetrics::step);
  const int64_t available = metrics.end() - first;
  const int64_t size = std::min<int64_t>(most, available);
  v1::ListMetricsResponse response;
  for (int64_t i = 0; i < size; ++i) {
    *response.add_metrics() = first[request.spread() ? (i + 1) * available / size - 1 : i];
  }
  if (size < available && !request.spread()) response.set_next_after_step(first[size - 1].step());
  return response;
}

}  // namespace lockstep
