#include "controller/server/job_changes.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "google/protobuf/text_format.h"
#include "google/protobuf/util/message_differencer.h"

namespace lockstep {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::util::MessageDifferencer;

const FieldDescriptor* KindOf(const v1::ModelSpec& model) {
  return v1::ModelSpec::descriptor()->FindFieldByNumber(model.kind_case());
}

std::string DescribeChange(const Message& saved, const Message& now, const FieldDescriptor* field) {
  if (field->is_repeated()) return absl::StrCat(field->name(), " differs");
  std::string was;
  std::string is;
  google::protobuf::TextFormat::PrintFieldValueToString(saved, field, -1, &was);
  google::protobuf::TextFormat::PrintFieldValueToString(now, field, -1, &is);
  return absl::StrCat(field->name(), " was ", was, " and is ", is);
}

}  // namespace

absl::Status CheckModelChanges(const v1::ModelSpec& saved, const v1::ModelSpec& model,
                               bool trains) {
  const FieldDescriptor* kind = KindOf(saved);
  if (kind == nullptr) return absl::OkStatus();
  if (kind != KindOf(model)) {
    return absl::FailedPreconditionError(absl::StrCat(
        "it holds a model.", kind->name(), ", and the job has a model.", KindOf(model)->name()));
  }
  // The head size follows the hidden size, whose change the workers explain better.
  const bool same_width = saved.llama().hidden_size() == model.llama().hidden_size();
  const Message& before = v1::ModelSpec::GetReflection()->GetMessage(saved, kind);
  const Message& after = v1::ModelSpec::GetReflection()->GetMessage(model, kind);
  // Only the fields that are set, since the release that saved may not have known the others.
  std::vector<const FieldDescriptor*> fields;
  before.GetReflection()->ListFields(before, &fields);
  std::vector<std::string> changes;
  for (const FieldDescriptor* field : fields) {
    const bool divides_heads = field->name() == "num_attention_heads" ||
                               field->name() == "n_head" ||
                               (field->name() == "head_dim" && same_width);
    if (trains && !divides_heads) continue;
    if (MessageDifferencer().CompareWithFields(before, after, {field}, {field})) continue;
    changes.push_back(
        absl::StrCat("model.", kind->name(), ".", DescribeChange(before, after, field)));
  }
  if (changes.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrJoin(changes, "; "));
}

std::vector<std::string> SampleOrderChanges(const v1::JobSpec& saved, const v1::JobSpec& job) {
  const v1::DataSpec& before = saved.data();
  const v1::DataSpec& after = job.data();
  const auto same = [](const v1::DataSource& a, const v1::DataSource& b) {
    return MessageDifferencer::Equals(a, b);
  };
  std::vector<std::string> fields;
  if (saved.seed() != job.seed()) fields.emplace_back("seed");
  if (before.sequence_length() != after.sequence_length()) {
    fields.emplace_back("data.sequence_length");
  }
  if (before.shuffle() != after.shuffle()) fields.emplace_back("data.shuffle");
  if (before.has_tokenizer() && before.tokenizer() != after.tokenizer())
    fields.emplace_back("data.tokenizer");
  if (before.has_end_token() != after.has_end_token() || before.end_token() != after.end_token()) {
    fields.emplace_back("data.end_token");
  }
  if (!std::ranges::equal(before.train(), after.train(), same)) fields.emplace_back("data.train");
  return fields;
}

}  // namespace lockstep
