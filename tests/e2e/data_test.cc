// Jobs on raw text and on tokens, and `lockstep tokenize`.
#include <csignal>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tests/support/cluster.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;
using ::testing::SizeIs;

class DataTest : public testing::Test {
 protected:
  DataTest() {
    std::string records = "{\"text\": \"\"}\n";
    for (int i = 0; i < 40; ++i)
      absl::StrAppend(&records, R"({"text": "the owl said )", i, "\"}\n");
    WriteText(records_, records);
  }

  std::vector<std::string> RunCommand(const std::string& source, const std::string& layout,
                                      int vocabulary = 282) const {
    const std::string job = absl::StrFormat(R"(
model: {gpt2: {vocab_size: %d, n_embd: 8, n_layer: 1, n_head: 2}}
data: {train: [{path: %s}], tokenizer: '%s', sequence_length: 16, shuffle: false,
       attend_across_documents: false, cache_directory: cache}
parallelism: {%s}
training: {steps: 3, global_batch_size: 2}
)",
                                            vocabulary, source, tokenizer_, layout);
    return {kCliProgram, "run", WriteText(folder_ + "/job.yaml", job), "--threads=1",
            "--metrics=" + folder_ + "/steps.jsonl"};
  }

  std::vector<double> TakeLosses() const {
    std::vector<double> losses;
    for (const auto& step : ReadMetrics(folder_ + "/steps.jsonl")) losses.push_back(step.loss());
    fs::remove(folder_ + "/steps.jsonl");
    return losses;
  }

  Outcome Tokenize() const {
    return RunProgram({kCliProgram, "tokenize", records_, "--tokenizer", tokenizer_, "--to",
                       folder_ + "/tokens/a", "--json"});
  }

  const std::string folder_ = NewFolder();
  const std::string records_ = folder_ + "/mes données.jsonl";
  const std::string tokenizer_ = fs::absolute("tests/unit/data/testdata/bpe.json");
};

TEST_F(DataTest, TextTrainsLikeItsTokens) {
  const Outcome raw = RunProgram(RunCommand("'mes d*'", "dp: 2"));
  ASSERT_EQ(raw.status, 0) << raw.err;
  EXPECT_THAT(raw.err, HasSubstr("1 empty document skipped"));
  EXPECT_EQ(raw.err.find("tokenized"), raw.err.rfind("tokenized")) << raw.err;
  const std::vector<double> losses = TakeLosses();
  EXPECT_THAT(losses, SizeIs(3));

  EXPECT_THAT(Tokenize().out, HasSubstr(R"("documents": 40, "empty_documents": 1)"));
  ASSERT_EQ(RunProgram(RunCommand("tokens/a", "dp: 2")).status, 0);
  EXPECT_EQ(TakeLosses(), losses);
}

TEST_F(DataTest, AnIdBeyondTheVocabularyIsTheSameErrorForEveryTp) {
  ASSERT_EQ(Tokenize().status, 0);
  for (const char* layout : {"tp: 1", "tp: 2"}) {
    const Outcome outcome = RunProgram(RunCommand("tokens/a.bin", layout, 281));
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.err, HasSubstr("data.train[0].path: " + folder_ +
                                       "/tokens/a.bin: token id 281 at position 0 is beyond"));
  }
}

TEST_F(DataTest, ABrokenLineFailsTheJobAndTheCommand) {
  WriteText(records_, ReadText(records_) + "{broken\n");
  const std::string message = records_ + ": line 42: is not valid JSON";
  const Outcome job = RunProgram(RunCommand("'*.jsonl'", "dp: 2"));
  EXPECT_EQ(job.status, 1);
  EXPECT_THAT(job.err, HasSubstr(message));
  const Outcome command = Tokenize();
  EXPECT_EQ(command.status, 2);
  EXPECT_THAT(command.err, HasSubstr(message));
}

TEST_F(DataTest, AJobCanBeStoppedWhileItTokenizes) {
  const std::string slow = WriteText(
      folder_ + "/slow", absl::StrCat("#!/bin/sh\necho $$ >", folder_, "/pid\nexec sleep 3600\n"));
  fs::permissions(slow, fs::perms::owner_all);
  std::vector<std::string> command = RunCommand("'*.jsonl'", "dp: 2");
  command.insert(command.begin(), {"/usr/bin/env", "LOCKSTEP_PROGRAM=" + slow});
  Process run(command);
  Await([&] { return ReadText(folder_ + "/pid").ends_with('\n'); }, [&] { return run.err(); });
  run.Signal(SIGINT);
  EXPECT_THAT(run.Finish().err, HasSubstr("CANCELLED"));
  const std::string child =
      absl::StrCat("/proc/", std::stoi(ReadText(folder_ + "/pid")), "/cmdline");
  Await([&] { return ReadText(child).empty(); }, [] { return "the child's end"; });
}

}  // namespace
}  // namespace lockstep
