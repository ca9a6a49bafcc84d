// Files that the tests of data write and read.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "common/corpus/token_reader.h"
#include "tests/support/status_matchers.h"

namespace lockstep {

using Ids = std::vector<int64_t>;

// Byte-level, with a few merges. It puts `<s>` before a text.
inline constexpr const char* kBpe = "tests/unit/data/testdata/bpe.json";
inline constexpr int kBpeEnd = 280;
inline constexpr int kBpeStart = 281;
// [PAD] [UNK] [CLS] [SEP] [MASK] the owl fox said ##s
inline constexpr const char* kWordPiece = "tests/unit/data/testdata/word_piece.json";
inline constexpr const char* kProgram = "controller/cli/lockstep";

inline std::string Put(const std::filesystem::path& path, std::string_view bytes) {
  std::filesystem::create_directories(path.parent_path());
  // Emptying a file first would have ext4 write it through to the disk, which slows the fuzzer.
  std::ofstream(path, std::filesystem::exists(path) ? std::ios::in : std::ios::out) << bytes;
  std::filesystem::resize_file(path, bytes.size());
  return path;
}

inline std::string Contents(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

template <typename T>
std::string BytesOf(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// An .idx file, without the product's writer.
inline std::string IndexOf(char type, const std::vector<int32_t>& lengths, const Ids& offsets,
                           const Ids& documents) {
  return std::string("MMIDIDX\0\0", 9) + BytesOf(Ids{1}) + type +
         BytesOf(Ids{std::ssize(lengths), std::ssize(documents)}) + BytesOf(lengths) +
         BytesOf(offsets) + BytesOf(documents);
}

inline Ids AllIds(const TokenReader& reader) {
  std::vector<Token> tokens(reader.size());
  EXPECT_OK(reader.Read(0, tokens));
  Ids ids;
  for (const Token& token : tokens) ids.push_back(token.id);
  return ids;
}

}  // namespace lockstep
