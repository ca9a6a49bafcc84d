#include "common/job/pretrained_rules.h"

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/job/numbers.h"
#include "common/job/rules.h"
#include "google/protobuf/text_format.h"

namespace lockstep {
namespace {

using ::google::protobuf::FieldDescriptor;
using ::google::protobuf::Message;

// Every fraction is a rate, an epsilon or the like. Llama has no weights for its positions.
bool MayChange(const FieldDescriptor& field, const v1::ModelSpec& model) {
  return field.type() == FieldDescriptor::TYPE_DOUBLE || field.name() == "rope_scaling" ||
         field.name() == "num_experts_per_tok" ||
         (field.name() == "max_position_embeddings" && model.has_llama());
}

std::string ValueOf(const Message& message, const FieldDescriptor* field) {
  std::string text;
  google::protobuf::TextFormat::PrintFieldValueToString(message, field, -1, &text);
  return text;
}

const FieldDescriptor* KindOf(const v1::ModelSpec& model) {
  return v1::ModelSpec::descriptor()->FindFieldByNumber(model.kind_case());
}

void CheckChanges(const v1::ModelSpec& config, const v1::ModelSpec& model, JobProblems& problems) {
  const FieldDescriptor* kind = KindOf(model);
  if (kind == nullptr) return;
  const std::string path = FieldPath("model", kind->name());
  if (kind != KindOf(config)) {
    problems.push_back({path, absl::StrCat("model.pretrained is a ", KindOf(config)->name())});
    return;
  }
  const Message& theirs = v1::ModelSpec::GetReflection()->GetMessage(config, kind);
  const Message& ours = v1::ModelSpec::GetReflection()->GetMessage(model, kind);
  std::vector<const FieldDescriptor*> given;
  ours.GetReflection()->ListFields(ours, &given);
  for (const FieldDescriptor* field : given) {
    if (MayChange(*field, model) || ValueOf(ours, field) == ValueOf(theirs, field)) continue;
    problems.push_back(
        {FieldPath(path, field->name()),
         absl::StrCat("is ", ValueOf(ours, field), ", but the weights of model.pretrained need ",
                      ValueOf(theirs, field))});
  }
}

}  // namespace

JobProblems ApplyPretrainedConfig(const v1::ModelSpec& config, v1::ModelSpec& model) {
  v1::JobSpec holder;
  v1::ModelSpec& filled = *holder.mutable_model() = config;
  JobProblems problems;
  ResolveNumbers(holder, problems);
  if (problems.empty()) ResolveModel(filled, problems);
  for (JobProblem& problem : problems) {
    problem = {"model.pretrained",
               absl::StrCat("its config.json gives ", problem.field, ": ", problem.message)};
  }
  if (problems.empty()) CheckChanges(filled, model, problems);
  if (!problems.empty()) return problems;

  if (model.llama().has_rope_scaling()) filled.mutable_llama()->clear_rope_scaling();
  filled.MergeFrom(model);
  model = filled;
  return {};
}

JobProblems CheckPretrainedConfig(const v1::ModelSpec& config, const v1::ModelSpec& model) {
  v1::ModelSpec filled = model;
  JobProblems problems = ApplyPretrainedConfig(config, filled);
  if (filled.llama().has_rope_scaling() && !model.llama().has_rope_scaling()) {
    problems.push_back({"model.llama.rope_scaling", "is missing, but model.pretrained has one"});
  }
  return problems;
}

}  // namespace lockstep
