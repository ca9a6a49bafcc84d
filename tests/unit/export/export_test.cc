#include "common/export/export.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/file.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/str_split.h"
#include "common/export/precision.h"
#include "common/job/reader.h"
#include "common/pretrained/tensors.h"
#include "common/tokenizer/tokenizer.h"
#include "tests/support/peer.h"
#include "tests/support/status_matchers.h"
#include "tests/unit/checkpoint/test_run.h"

namespace lockstep {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

const std::string kLlama =
    "llama: {vocab_size: 259, hidden_size: 16, intermediate_size: 22, num_hidden_layers: 2, "
    "num_attention_heads: 4, num_key_value_heads: 2";
const std::string kGpt2 =
    "gpt2: {vocab_size: 259, n_embd: 36, n_layer: 2, n_head: 2, n_positions: 8}";
const std::string kBert =
    "bert: {vocab_size: 259, hidden_size: 8, intermediate_size: 12, num_hidden_layers: 1, "
    "num_attention_heads: 2, max_position_embeddings: 8}";

v1::JobSpec JobOf(const std::string& model) {
  return ReadJob("{model: {" + model +
                 "}, data: {train: [{path: /a.txt}], sequence_length: 8}, "
                 "training: {steps: 1, global_batch_size: 1}}")
      .value();
}

std::string WriteTokenizer() {
  std::string path = NewFolder() + "/mine.json";
  const std::string step =
      R"({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false})";
  const std::string flags =
      R"("single_word": false, "lstrip": false, "rstrip": false, "normalized": false)";
  Spit(path, R"({"added_tokens": [{"id": 4, "content": "<end>", "special": true, )" + flags +
                 R"(}], "pre_tokenizer": )" + step + R"(, "model": {"type": "BPE",
      "vocab": {"a": 0, "b": 1, "Ġ": 2, "ab": 3}, "merges": ["a b"]}})");
  return path;
}

// Three ranks. Weights are split by rows or by columns, and masters into flat ranges as by ZeRO.
std::string Save(const v1::JobSpec& job, const std::string& dtype, const std::string& extra = "") {
  RankPieces ranks(3);
  int count = 0;
  for (const ModelTensor& tensor : ModelTensors(job.model())) {
    const int dimension = ++count % std::ssize(tensor.shape);
    for (int rank = 0; rank < 3; ++rank) {
      const Range part = EvenSplit(tensor.shape[dimension], 3, rank);
      ranks[rank].push_back(
          {ShardSpec::Slice("model/" + tensor.name, tensor.shape, dimension, part), dtype});
      if (dtype == "F32") continue;
      const Range flat = EvenSplit(NumElements(tensor.shape), 3, rank);
      for (const Box& box : BoxesOfFlatRange(WholeBox(tensor.shape), flat)) {
        ranks[rank].push_back({{"master/" + tensor.name, tensor.shape, box}, "F32"});
      }
    }
  }
  if (!extra.empty()) ranks[0].push_back({ShardSpec::Whole(extra, {2}), dtype});
  const auto directory = CheckpointDirectory::Claim(NewFolder(), "job").value();
  return directory->Commit(job, WriteShards(directory->path(), 7, ranks)).value();
}

TEST(ExportTest, TransformersLoadsTheSameWeightsAndTokenizer) {
  std::vector<std::string> arguments;
  const auto add = [&](const v1::JobSpec& job, const std::string& dtype, ExportRequest request) {
    request.checkpoint = Save(job, dtype);
    request.folder = NewFolder() + "/new/modèle 1";
    request.buffer_bytes = 1000;
    arguments.insert(arguments.end(), {request.checkpoint, request.folder, job.data().tokenizer()});
    return Export(request).value();
  };
  const auto with_tokenizer = [](v1::JobSpec job) {
    job.mutable_data()->set_tokenizer(WriteTokenizer());
    job.mutable_data()->set_end_token("<end>");
    return job;
  };
  EXPECT_THAT(
      add(JobOf(kLlama + "}"), "F32", {}).files,
      ElementsAre("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"));
  EXPECT_TRUE(Tokenizer::Load(arguments[1]).value().is_bytes());
  EXPECT_THAT(
      add(with_tokenizer(JobOf(kGpt2)), "BF16", {.precision = "fp32", .max_file_bytes = 30'000})
          .files,
      Contains("model.safetensors.index.json"));
  add(JobOf(kGpt2), "BF16", {});
  add(with_tokenizer(JobOf(kLlama + ", qkv_bias: true, tie_word_embeddings: true}")), "F16", {});
  add(JobOf(kBert), "F32", {});

  const std::vector<std::string> lines = absl::StrSplit(
      RunPeer("tests.unit.export.check_exports", arguments), '\n', absl::SkipEmpty());
  EXPECT_THAT(lines, ElementsAre("LlamaForCausalLM torch.float32 untied None None",
                                 "GPT2LMHeadModel torch.float32 tied 4 <end>",
                                 "GPT2LMHeadModel torch.bfloat16 tied None None",
                                 "Qwen2ForCausalLM torch.float16 tied 4 <end>",
                                 "BertForMaskedLM torch.float32 tied None None"));
}

TEST(ExportTest, RoundsToTheNearestAndNoticesOverflow) {
  const auto convert = [](const char* to, std::vector<float> values, bool fits) {
    std::vector<uint16_t> bits(values.size());
    EXPECT_EQ(Convert(*FindPrecision("fp32"),
                      {reinterpret_cast<const char*>(values.data()), 4 * values.size()},
                      *FindPrecision(to), {reinterpret_cast<char*>(bits.data()), 2 * bits.size()}),
              fits);
    return bits;
  };
  EXPECT_THAT(convert("bf16", {1 + 0x1p-8F, 1 + 0x3p-8F, 1 + 0x1.1p-8F, -2}, true),
              ElementsAre(0x3f80, 0x3f82, 0x3f81, 0xc000));
  EXPECT_THAT(convert("fp16", {1 + 0x1p-11F, 1 + 0x3p-11F, 0x1p-24F, 65504}, true),
              ElementsAre(0x3c00, 0x3c02, 1, 0x7bff));
  EXPECT_THAT(convert("fp16", {1, 70000}, false), ElementsAre(0x3c00, 0x7c00));
}

TEST(ExportTest, CarriesOverWhatCameWithTheTokenizer) {
  v1::JobSpec job = JobOf(kGpt2);
  job.mutable_data()->set_tokenizer(WriteTokenizer());
  const std::string source = std::filesystem::path(job.data().tokenizer()).parent_path();
  Spit(source + "/config.json", R"({"model_type": "gpt2", "bos_token_id": 1, "eos_token_id": 1})");
  Spit(source + "/generation_config.json", R"({"top_k": 3, "eos_token_id": [4]})");
  Spit(source + "/tokenizer_config.json", R"({"eos_token": "<end>"})");
  Spit(source + "/chat_template.jinja", "{{ text }}");
  ExportRequest request = {.checkpoint = Save(job, "F32"), .folder = NewFolder()};
  ASSERT_OK(Export(request));
  EXPECT_THAT(
      Slurp(request.folder + "/config.json"),
      AllOf(HasSubstr(R"("bos_token_id": 1)"), HasSubstr("\"eos_token_id\": [\n    1,\n    4\n")));
  EXPECT_THAT(Slurp(request.folder + "/generation_config.json"), HasSubstr(R"("top_k": 3)"));
  EXPECT_THAT(Slurp(request.folder + "/tokenizer_config.json"), Not(HasSubstr("tokenizer_class")));
  EXPECT_EQ(Slurp(request.folder + "/chat_template.jinja"), "{{ text }}");

  std::filesystem::remove_all(source);
  request.overwrite = true;
  EXPECT_THAT(Export(request), FailsWith(AllOf(HasSubstr("mine.json"), HasSubstr("--tokenizer"))));
  request.tokenizer = "none";
  ASSERT_OK(Export(request));
  EXPECT_THAT(ListFolder(request.folder).value(), ElementsAre("config.json", "model.safetensors"));
}

TEST(ExportTest, DoesNotPassOffBytesAsTheTokenizerOfTokenizedData) {
  v1::JobSpec job = JobOf(kGpt2);
  const std::string data = NewFolder();
  for (const char* name : {"/web.bin", "/web.idx"}) Spit(data + name, "");
  for (const std::string& path : {data + "/gone.bin", data + "/web", data + "/w*", data}) {
    job.mutable_data()->mutable_train(0)->set_path(path);
    ASSERT_OK_AND_ASSIGN(const ExportResult result,
                         Export({.checkpoint = Save(job, "F32"), .folder = NewFolder()}));
    EXPECT_THAT(result.files, ElementsAre("config.json", "model.safetensors")) << path;
    EXPECT_THAT(result.warnings, ElementsAre(HasSubstr("--tokenizer")));
  }
}

TEST(ExportTest, ReplacesAModelOnlyWhenAskedAndOnlyWithAWholeOne) {
  const std::string folder = NewFolder();
  Spit(folder + "/README.md", "mine");
  ASSERT_OK(
      Export({.checkpoint = Save(JobOf(kGpt2), "F32"), .folder = folder, .max_file_bytes = 1}));
  const std::vector<std::string> before = ListFolder(folder).value();
  const std::string config = Slurp(folder + "/config.json");

  ExportRequest request = {.checkpoint = Save(JobOf(kLlama + "}"), "F32"), .folder = folder};
  EXPECT_THAT(Export(request),
              FailsWith(AllOf(HasSubstr("already has config.json"), HasSubstr("--overwrite"))));
  request.overwrite = true;
  {
    const Descriptor lock(open(folder.c_str(), O_RDONLY | O_CLOEXEC));
    ASSERT_EQ(flock(lock.get(), LOCK_EX), 0);
    EXPECT_THAT(Export(request), FailsWith(HasSubstr("another export")));
  }
  const std::string shard = ShardPath(request.checkpoint, 2);
  FlipBit(shard, -1);
  EXPECT_THAT(Export(request), FailsWith(HasSubstr(shard + " is damaged")));
  EXPECT_EQ(ListFolder(folder).value(), before);
  EXPECT_EQ(Slurp(folder + "/config.json"), config);

  FlipBit(shard, -1);
  std::filesystem::create_directories(folder + "/.lockstep-export/left");
  ASSERT_OK(Export(request));
  EXPECT_THAT(ListFolder(folder).value(),
              ElementsAre("README.md", "config.json", "model.safetensors", "tokenizer.json",
                          "tokenizer_config.json"));
}

TEST(ExportTest, RefusesWhatWouldNotBeTheSameModel) {
  const std::string parent = NewFolder();
  const auto refused = [&](const std::string& checkpoint, const std::string& precision,
                           const std::string& message) {
    EXPECT_THAT(
        Export({.checkpoint = checkpoint, .folder = parent + "/out", .precision = precision}),
        FailsWith(HasSubstr(message)));
    EXPECT_THAT(ListFolder(parent).value(), IsEmpty());
  };
  const v1::JobSpec job = JobOf(kGpt2);
  refused(Save(job, "F32", "model/adapter"), "", R"(no place for "model/adapter")");
  refused(Save(job, "F32"), "fp16", "transformer.wte.weight has a value too large for fp16");
  refused(Save(job, "F32"), "int8", "--precision must be");
  refused(parent + "/none", "", parent + "/none");
  v1::JobSpec small = job;
  small.mutable_model()->mutable_gpt2()->set_vocab_size(100);
  EXPECT_THAT(Export({.checkpoint = Save(small, "F32"), .folder = parent, .tokenizer = "bytes"}),
              FailsWith("--tokenizer has 256 tokens, but the model only 100"));
  v1::JobSpec graph = job;
  graph.mutable_model()->mutable_graph();
  refused(Save(graph, "F32", "model/w"), "", "model.graph");
}

int64_t PeakBytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") continue;
  int64_t kilobytes = 0;
  status >> kilobytes;
  return kilobytes << 10;
}

TEST(ExportTest, NeverHoldsAWholeTensor) {
  // The embedding has 16 MiB, and two of the transposed weights 8 MiB each.
  const std::string checkpoint = Save(JobOf("gpt2: {vocab_size: 65536, n_embd: 64, n_inner: 32768, "
                                            "n_layer: 1, n_head: 2, n_positions: 8}"),
                                      "F32");
  malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << "5";  // Forgets the peak so far.
  const int64_t before = PeakBytes();
  ASSERT_OK(Export({.checkpoint = checkpoint, .folder = NewFolder(), .buffer_bytes = 1 << 20}));
  EXPECT_GT(PeakBytes(), before);
  EXPECT_LT(PeakBytes() - before, 7 << 20);
}

}  // namespace
}  // namespace lockstep
