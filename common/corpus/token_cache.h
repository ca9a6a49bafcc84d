// Tokenizes a source once, however many workers and jobs ask for it, and again when it changes.
//
//   FOLDER/RECIPE/STATE/{tokens.bin, tokens.idx, manifest.json, host}
//
// RECIPE is a hash of the format's version, the source, the tokenizer and the special tokens. STATE
// is a hash of the files' names, sizes and times. An entry appears whole, by a rename.
#pragma once

#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/corpus/cache_settings.h"
#include "common/corpus/packing.h"
#include "common/corpus/source_files.h"
#include "common/corpus/summary.h"
#include "common/corpus/token_reader.h"

namespace lockstep {

struct CacheRequest {
  SourceSpec source;
  std::vector<SourceFile> files;  // As ListSource gave them.
  std::string tokenizer;
  std::string tokenizer_fingerprint;
  Packing packing;
};

struct CacheEntry {
  TokenReader tokens;
  TokenSummary summary;
  bool fresh = false;  // This very call has made it.
};

// Takes as long as tokenizing does, here or in another process, unless it is stopped. A damaged
// entry is made again, and this host's entries for earlier states of the source are removed.
absl::StatusOr<CacheEntry> CachedTokens(const TokenCacheSettings& settings,
                                        const CacheRequest& request, const std::stop_token& stop);

absl::StatusOr<CacheEntry> OpenCacheEntry(const std::string& folder);

}  // namespace lockstep
