#include "common/export/export.h"

#include <memory>

#include "absl/strings/str_cat.h"
#include "common/base/status_macros.h"
#include "common/checkpoint/catalog.h"
#include "common/checkpoint/reader.h"
#include "common/corpus/tokenized.h"
#include "common/export/description.h"
#include "common/export/destination.h"
#include "common/export/precision.h"
#include "common/export/weights.h"
#include "common/job/job.h"
#include "common/pretrained/config.h"
#include "common/pretrained/source.h"
#include "common/tokenizer/tokenizer.h"

namespace lockstep {
namespace {

// A path or `bytes`. Empty for none.
absl::StatusOr<std::string> ChooseTokenizer(const ExportRequest& request, const v1::JobSpec& job,
                                            std::vector<std::string>& warnings) {
  const int vocabulary = VocabularySize(job.model());
  if (request.tokenizer == "none") return "";
  if (!request.tokenizer.empty()) {
    ASSIGN_OR_RETURN(const Tokenizer given, Tokenizer::Load(request.tokenizer));
    if (given.vocab_size() <= vocabulary) return request.tokenizer;
    return absl::InvalidArgumentError(absl::StrCat("--tokenizer has ", given.vocab_size(),
                                                   " tokens, but the model only ", vocabulary));
  }
  if (HasUnknownTokenizer(job)) {
    warnings.emplace_back(
        "the job does not say which tokenizer made its data; --tokenizer adds one");
    return "";
  }
  ASSIGN_OR_RETURN(const v1::JobSpec local, WithLocalFiles(job, {.hub = request.hub}));
  return local.data().tokenizer();
}

}  // namespace

absl::StatusOr<ExportResult> Export(const ExportRequest& request) {
  const Precision* precision = FindPrecision(request.precision);
  if (precision == nullptr && !request.precision.empty()) {
    return absl::InvalidArgumentError("--precision must be fp32, bf16 or fp16");
  }
  if (request.folder.empty()) return absl::InvalidArgumentError("--to must name a folder");
  ASSIGN_OR_RETURN(const ResumePoint point, ResolveCheckpoint(request.checkpoint));
  ExportResult result = {.checkpoint = point.checkpoint->folder, .warnings = point.warnings};
  ASSIGN_OR_RETURN(CheckpointReader reader, CheckpointReader::Open(result.checkpoint));
  const v1::JobSpec& job = reader.manifest().job();

  // All that can be refused is, before the folder is touched.
  RETURN_IF_ERROR(ModelConfigJson(job.model()).status());
  ASSIGN_OR_RETURN(const WeightsPlan plan, PlanWeights(reader, precision));
  ASSIGN_OR_RETURN(const std::string tokenizer, ChooseTokenizer(request, job, result.warnings));
  ASSIGN_OR_RETURN(const auto description, DescribeModel(job, *plan.precision, tokenizer));

  ASSIGN_OR_RETURN(const std::unique_ptr<Destination> destination,
                   Destination::Claim(request.folder, request.overwrite));
  for (const auto& [name, text] : description) RETURN_IF_ERROR(destination->Write(name, text));
  RETURN_IF_ERROR(WriteWeights(plan, request, reader, *destination));
  ASSIGN_OR_RETURN(result.files, destination->Commit());
  result.step = reader.manifest().step();
  result.precision = plan.precision->name;
  result.parameters = plan.parameters;
  return result;
}

}  // namespace lockstep
