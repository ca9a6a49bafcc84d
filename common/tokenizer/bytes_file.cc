#include "common/tokenizer/bytes_file.h"

#include "absl/strings/str_format.h"
#include "common/tokenizer/bpe.h"

namespace lockstep {

// Exports are recognized by this exact text, so it must never change.
std::string BytesTokenizerJson() {
  constexpr const char* kStep =
      R"({"type":"ByteLevel","add_prefix_space":false,"trim_offsets":false,"use_regex":false})";
  std::string vocabulary;
  for (int byte = 0; byte < 256; ++byte) {
    absl::StrAppendFormat(&vocabulary, R"(%s"\u%04x":%d)", byte == 0 ? "" : ",",
                          CharacterOfByte(byte), byte);
  }
  return absl::StrFormat(R"({"version":"1.0","added_tokens":[],"pre_tokenizer":%s,"decoder":%s,)"
                         R"("model":{"type":"BPE","vocab":{%s},"merges":[]}})",
                         kStep, kStep, vocabulary);
}

}  // namespace lockstep
