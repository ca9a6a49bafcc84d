// The token cache, with the real `lockstep` behind a script that counts its runs.
#include <fcntl.h>
#include <sys/file.h>

#include <future>
#include <thread>

#include "absl/strings/str_cat.h"
#include "common/corpus/token_cache.h"
#include "tests/support/folder.h"
#include "tests/unit/data/files.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::SizeIs;

constexpr const char* kVersion1 = "tests/unit/data/testdata/version-1";

class CacheTest : public testing::Test {
 protected:
  CacheTest() {
    Put(source_.path, R"({"text": "the owl"})");
    RunFirst("");
  }

  // Has the program start with this shell code.
  void RunFirst(const std::string& code) const {
    Put(settings_.program, absl::StrCat("#!/bin/sh\necho >>", folder_, "/runs\n", code, "\nexec ",
                                        kProgram, " \"$@\"\n"));
    fs::permissions(settings_.program, fs::perms::owner_all);
  }

  size_t runs() const { return Contents(folder_ + "/runs").size(); }

  absl::StatusOr<CacheEntry> Get(const std::stop_token& stop = {}) const {
    ASSIGN_OR_RETURN(const Tokenizer tokenizer, Tokenizer::Load(tokenizer_));
    ASSIGN_OR_RETURN(const std::vector<SourceFile> files, ListSource(source_));
    ASSIGN_OR_RETURN(const Packing packing, PackingFor(tokenizer, end_token_));
    return CachedTokens(settings_, {source_, files, tokenizer_, tokenizer.fingerprint(), packing},
                        stop);
  }

  Ids GetIds() const { return AllIds(Get().value().tokens); }
  fs::path EntryFolder() const { return fs::path(Get().value().tokens.path()).parent_path(); }

  const std::string folder_ = NewFolder();
  TokenCacheSettings settings_ = {.folder = folder_ + "/cache",
                                  .program = folder_ + "/program",
                                  .patience = std::chrono::minutes(5)};
  SourceSpec source_ = {folder_ + "/data/a.jsonl"};
  std::string tokenizer_ = Put(folder_ + "/tokenizer.json", Contents(kWordPiece));
  std::optional<std::string> end_token_;
};

TEST_F(CacheTest, SeveralWorkersTokenizeOnceAndLeaveTheDataFolderAlone) {
  const fs::path data = folder_ + "/data";
  fs::permissions(data, fs::perms::owner_read | fs::perms::owner_exec);
  const fs::file_time_type written = fs::last_write_time(data);
  std::vector<std::future<Ids>> workers(4);
  for (auto& worker : workers) worker = std::async(std::launch::async, [&] { return GetIds(); });
  for (auto& worker : workers) EXPECT_THAT(worker.get(), ElementsAre(5, 6, 3));
  EXPECT_EQ(runs(), 1);
  // Root may write anywhere, but would have left a trace.
  EXPECT_EQ(fs::last_write_time(data), written);
  fs::permissions(data, fs::perms::owner_all);
}

TEST_F(CacheTest, NoticesAChangeOfInputTokenizerOrEndToken) {
  source_.path = folder_ + "/data/*";
  const fs::path first = EntryFolder();
  const std::string file = folder_ + "/data/a.jsonl";
  const fs::file_time_type written = fs::last_write_time(file);
  Put(file, R"({"text": "the fox"})");
  fs::last_write_time(file, written);
  EXPECT_THAT(GetIds(), ElementsAre(5, 7, 3));
  EXPECT_FALSE(fs::exists(first));

  Put(folder_ + "/data/b.txt", "said");
  EXPECT_THAT(GetIds(), ElementsAre(5, 7, 3, 8, 3));
  end_token_ = "[PAD]";
  EXPECT_THAT(GetIds(), ElementsAre(5, 7, 0, 8, 0));
  end_token_ = "";
  EXPECT_THAT(GetIds(), ElementsAre(5, 7, 8));
  std::string json = Contents(tokenizer_);
  Put(tokenizer_, json.replace(json.find("fox"), 3, "dog"));
  EXPECT_THAT(GetIds(), ElementsAre(5, 1, 8));
  EXPECT_EQ(runs(), 6);
}

TEST_F(CacheTest, KeepsWhatAnotherHostMadeOfItsOwnCopy) {
  const fs::path other = EntryFolder();
  Put(other / "host", "elsewhere");
  Put(source_.path, R"({"text": "fox"})");
  ASSERT_OK(Get());
  EXPECT_OK(OpenCacheEntry(other));
}

TEST_F(CacheTest, RecoversFromACrashADamagedEntryAndAFrozenWorker) {
  RunFirst(
      "for word; do case $word in --to=*) echo half >\"${word#--to=}.bin\";; esac; done\n"
      "kill -KILL $$");
  EXPECT_THAT(Get(), FailsWith(AllOf(HasSubstr(source_.path), HasSubstr("status 137"))));
  RunFirst("");
  const std::string entry = EntryFolder();

  // A worker that was killed leaves its half-made entry, and one that is frozen its lock too.
  fs::copy(entry, entry + ".0badf00d.partial");
  fs::resize_file(entry + "/tokens.bin", 2);
  const Descriptor lock(open((entry + ".lock").c_str(), O_RDWR | O_CLOEXEC));
  ASSERT_EQ(flock(lock.get(), LOCK_EX | LOCK_NB), 0);
  settings_.patience = std::chrono::milliseconds(200);
  EXPECT_THAT(GetIds(), ElementsAre(5, 6, 3));
  EXPECT_THAT(ListFolder(fs::path(entry).parent_path()).value(), SizeIs(2));
}

TEST_F(CacheTest, StopsWhenAsked) {
  RunFirst("exec sleep 3600");
  std::stop_source stop;
  const std::jthread stopper([&](const std::stop_token& ended) {
    while (runs() == 0 && !ended.stop_requested()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    stop.request_stop();
  });
  EXPECT_THAT(Get(stop.get_token()), FailsWith(HasSubstr("was stopped")));
}

TEST_F(CacheTest, ErrorsSayWhatIsWrong) {
  RunFirst("echo >>" + source_.path);
  EXPECT_THAT(Get(), FailsWith(HasSubstr("changed while it was being tokenized")));
  RunFirst("");
  Put(source_.path, "\n{\"text\": 1}");
  EXPECT_THAT(Get(),
              FailsWith(source_.path + ": line 2: the field 'text' is a number, not a string"));
  settings_.program = "";
  EXPECT_THAT(Get(), FailsWith(HasSubstr("needs `lockstep`")));
  settings_.folder = source_.path;
  EXPECT_THAT(Get(), FailsWith(HasSubstr("data.cache_directory")));
}

TEST_F(CacheTest, ReadsVersionOneAndStillWritesIt) {
  ASSERT_OK_AND_ASSIGN(const CacheEntry stored, OpenCacheEntry(kVersion1));
  EXPECT_THAT(AllIds(stored.tokens), ElementsAre(5, 6, 8, 3, 7, 9, 5, 3));
  EXPECT_EQ(DescribeSummary(stored.summary), "2 documents, 8 tokens; 1 empty document skipped");

  // If this differs, kTokenFormatVersion must go up, or users would keep their old tokens.
  source_ = {.path = Put(source_.path, Contents(absl::StrCat(kVersion1, ".jsonl"))),
             .prompt_field = "q",
             .completion_field = "a"};
  const fs::path entry = EntryFolder();
  for (const char* name : {"tokens.bin", "tokens.idx"}) {
    EXPECT_EQ(Contents(entry / name), Contents(fs::path(kVersion1) / name));
  }
  Put(entry / "manifest.json", R"({"format_version": 2})");
  EXPECT_THAT(OpenCacheEntry(entry), FailsWith(HasSubstr("format version 2")));
}

}  // namespace
}  // namespace lockstep
