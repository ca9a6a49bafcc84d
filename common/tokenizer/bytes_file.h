// The `bytes` tokenizer as a tokenizer.json, for other programs.
#pragma once

#include <string>

namespace lockstep {

// Byte-level BPE without merges, whose ids are the bytes. Tokenizer reads it back as `bytes`.
std::string BytesTokenizerJson();

}  // namespace lockstep
