// From files of text to .bin/.idx.
#include "common/corpus/tokenize.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/support/folder.h"
#include "tests/support/peer.h"
#include "tests/unit/data/files.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class TokenizeTest : public testing::Test {
 protected:
  absl::StatusOr<TokenSummary> Tokenize(const std::string& name, const std::string& field = "text",
                                        int threads = 3) const {
    TokenizeRequest request = {.fields = {.text = field}, .prefix = out_, .threads = threads};
    ASSIGN_OR_RETURN(request.files, ListSource({folder_ / name}));
    ASSIGN_OR_RETURN(request.packing, PackingFor(tokenizer_, std::nullopt));
    return TokenizeFiles(tokenizer_, request);
  }

  absl::StatusOr<TokenSummary> TokenizeNew(const std::string& name, std::string_view bytes) const {
    Put(folder_ / name, bytes);
    return Tokenize(name);
  }

  Ids IdsOf(const std::string& name, std::string_view bytes) const {
    EXPECT_OK(TokenizeNew(name, bytes));
    return AllIds(TokenReader::Open(out_).value());
  }

  std::string Listed(const std::string& path, const std::string& format = "") const {
    const absl::StatusOr<std::vector<SourceFile>> files = ListSource({folder_ / path, format});
    if (!files.ok()) return std::string(files.status().message());
    return absl::StrJoin(*files, " ", [&](std::string* out, const SourceFile& file) {
      *out += fs::path(file.path).lexically_relative(folder_);
    });
  }

  Tokenizer tokenizer_ = Tokenizer::Load(kBpe).value();
  const fs::path folder_ = fs::path(NewFolder()) / "mes données [1]";
  const std::string out_ = NewFolder() + "/out";
};

TEST_F(TokenizeTest, EveryFormatGivesThePairThatPythonWrites) {
  fs::create_directory(folder_);
  RunPeer("tests.unit.data.write_sources", {kBpe, folder_});
  const auto expect_pair = [&](const std::string& name) {
    EXPECT_TRUE(Contents(out_ + ".bin") == Contents(folder_ / (name + ".bin")));
    EXPECT_TRUE(Contents(out_ + ".idx") == Contents(folder_ / (name + ".idx")));
  };
  for (int threads = 1;
       const char* name : {"a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.parquet", "b.parquet"}) {
    SCOPED_TRACE(name);
    ASSERT_OK_AND_ASSIGN(const TokenSummary summary, Tokenize(name, "body", threads++));
    EXPECT_EQ(summary.empty_documents, 2);
    EXPECT_EQ(2 * summary.tokens, fs::file_size(out_ + ".bin"));
    expect_pair("records");
  }
  for (const char* name : {"a.txt", "windows.txt", "a.txt.gz"}) {
    SCOPED_TRACE(name);
    ASSERT_OK(Tokenize(name));
    expect_pair("text");
  }

  EXPECT_THAT(Tokenize("a.parquet"), FailsWith(HasSubstr("no column 'text', only id, body")));
  EXPECT_THAT(Tokenize("a.parquet", "id"), FailsWith(HasSubstr("one string in each row")));
  for (const std::string name : {"a.jsonl.gz", "a.jsonl.zst", "a.parquet"}) {
    fs::resize_file(folder_ / name, fs::file_size(folder_ / name) - 2);
    EXPECT_THAT(Tokenize(name, "body"), FailsWith(HasSubstr((folder_ / name).string())));
  }
  expect_pair("text");
}

TEST_F(TokenizeTest, TextIsTheSameHoweverItWasSaved) {
  const Ids clean = IdsOf("a.txt", "the owl\n\nthe fox\n");
  EXPECT_EQ(clean.front(), kBpeStart);
  EXPECT_EQ(clean.back(), kBpeEnd);
  for (const char* text :
       {"\xef\xbb\xbfthe owl\n\nthe fox\n", "the owl\r\n\r\nthe fox\r\n", "the owl\r\rthe fox\r",
        "the owl\n\nthe fox", "\n \r\nthe owl\n\nthe fox\n\n\t\n "}) {
    EXPECT_EQ(IdsOf("a.txt", text), clean) << text;
  }
  // A CRLF, and blank lines, across the border between two reads.
  const std::string words(kChunkBytes - 3, 'x');
  EXPECT_TRUE(IdsOf("a.txt", words + " a\r\nb") == IdsOf("a.txt", words + " a\nb\n"));
  EXPECT_TRUE(IdsOf("a.txt", words + " a\n\n\n\n") == IdsOf("a.txt", words + " a"));
}

TEST_F(TokenizeTest, RecordsAreTheSameHoweverTheyWereSaved) {
  const Ids clean = IdsOf("a.jsonl", "{\"text\":\"é\"}\n{\"text\":\"b\"}\n");
  for (const char* text :
       {"\xef\xbb\xbf{\"text\":\"é\"}\r\n{\"text\":\"b\"}\r\n",
        "\n{\"text\":\"\\u00e9\"} \n \t\n\n {\"text\" : \"b\"}",
        "{\"a\":{\"text\":1},\"text\":\"é\",\"z\":[\"text\",null]}\n{\"text\":\"b\"}\n"}) {
    EXPECT_EQ(IdsOf("A.JSONL", text), clean) << text;
  }
}

TEST_F(TokenizeTest, BytesTakesTextExactlyAndEndsRecordsWithANewline) {
  tokenizer_ = Tokenizer::Bytes();
  EXPECT_THAT(IdsOf("a.txt", "\xef\xbb\xbf\r\n\xff"), ElementsAre(0xef, 0xbb, 0xbf, 13, 10, 255));
  EXPECT_THAT(IdsOf("a.jsonl", R"({"text": "a"})"), ElementsAre('a', '\n'));
}

TEST_F(TokenizeTest, EmptyDocumentsAreSkippedAndCounted) {
  Put(folder_ / "blank.txt", "\n\n");
  Put(folder_ / "empty.txt", "");
  Put(folder_ / "a.jsonl", "{\"text\": \"\"}\n{\"text\": \"a\"}\n\n{\"text\": null}\n");
  ASSERT_OK_AND_ASSIGN(const TokenSummary summary, Tokenize(""));
  EXPECT_EQ(DescribeSummary(summary), "1 document, 3 tokens; 4 empty documents skipped");
  EXPECT_THAT(Tokenize("blank.txt"), FailsWith(HasSubstr("blank.txt: every document is empty")));
  EXPECT_EQ(SummaryFromJson(SummaryToJson(summary)).value(), summary);
}

TEST_F(TokenizeTest, ABadLineIsNamedAndNothingIsWritten) {
  std::string good;
  for (int i = 0; i < 20'000; ++i) good += "{\"text\": \"the owl\"}\r\n\r\n";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"text": "cut)", "is not valid JSON at byte 14"},
      {R"({"text": "a"} {"text": "b"})", "is not valid JSON"},
      {"{", "is not valid JSON at byte 2: unexpected end of input; each record"},
      {"{\"text\": \"caf\xe9\"}", "is not valid JSON at byte 15: invalid string: ill-formed UTF-8"},
      {std::string(R"({"text": "a"})") + '\0', "is not valid JSON: it has a zero byte"},
      {"// notes", "is a comment"},
      {R"([{"text": "a"}])", "is an array, but JSON Lines"},
      {R"({"text": ["a"]})", "the field 'text' is an array, not a string"},
      {R"({"id": 1, "Text": "a"})", "has no field 'text', only id, Text"}};
  for (const auto& [line, problem] : cases) {
    EXPECT_THAT(TokenizeNew("a.jsonl", absl::StrCat(good, line, "\n", good, "later\n")),
                FailsWith(HasSubstr((folder_ / "a.jsonl: line 40001: ").string() + problem)));
  }
  EXPECT_THAT(TokenizeNew("a.txt", "\n" + good + "caf\xe9\n"),
              FailsWith(HasSubstr("a.txt: line 40002: is not UTF-8")));
  EXPECT_THAT(TokenizeNew("a.txt", "\xff\xfex"), FailsWith(HasSubstr("a.txt: is UTF-16")));
  EXPECT_THAT(TokenizeNew("a.txt", "PK\3\4"), FailsWith(HasSubstr("a.txt: is a zip file")));
  EXPECT_THAT(TokenizeNew("a.tar", "a.txt" + std::string(252, '\0') + "ustar"),
              FailsWith(HasSubstr("a.tar: is a tar file")));
  EXPECT_THAT(ListFolder(fs::path(out_).parent_path()).value(), IsEmpty());
}

TEST_F(TokenizeTest, FoldersAndPatternsGiveTheirFilesInOrder) {
  for (const char* name : {"d/b.txt", "d/a.jsonl.gz", "d/README.md", "d/info.json", "d/.old/c.txt",
                           "d/sub/c.txt", "d/x[1].txt", "t/p.bin", "t/p.idx"}) {
    Put(folder_ / name, "");
  }
  fs::create_directory_symlink("..", folder_ / "d/sub/up");
  EXPECT_EQ(Listed("d"), "d/a.jsonl.gz d/b.txt d/sub/c.txt d/x[1].txt");
  EXPECT_EQ(Listed("d", "jsonl"), "d/a.jsonl.gz d/info.json");
  EXPECT_EQ(Listed("d/*.md"), "d/README.md");
  EXPECT_EQ(Listed("?/**/[bc].txt"), "d/b.txt d/sub/c.txt");
  EXPECT_EQ(Listed("d/x[1].txt"), "d/x[1].txt");
  for (const char* pair : {"t", "t/*", "t/p", "t/p.bin", "t/p.idx"}) EXPECT_EQ(Listed(pair), "t/p");
  EXPECT_THAT(Listed("d/*.csv"), HasSubstr("d/*.csv: matches no file"));
  EXPECT_THAT(Listed("t", "parquet"), HasSubstr("is a folder without parquet files"));
  EXPECT_THAT(ListSource({.path = folder_ / "d/b.txt", .text_field = "body"}),
              FailsWith(AllOf(HasSubstr("b.txt"), HasSubstr("has no fields"))));
  EXPECT_THAT(Tokenize("t"), FailsWith(HasSubstr("holds tokens already")));
}

}  // namespace
}  // namespace lockstep
