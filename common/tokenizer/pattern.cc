#include "common/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <cstdint>
#include <new>
#include <string>

#include "absl/strings/str_replace.h"

namespace lockstep {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// With our own expressions, PCRE2 fails to make something only for want of memory.
template <typename T>
Owned<T> Own(T* object, void (*release)(T*)) {
  if (object == nullptr) throw std::bad_alloc();
  return {object, release};
}

}  // namespace

struct Pattern::Compiled {
  Owned<pcre2_code> code;
  Owned<pcre2_match_context> context;
  // False where the system forbids generated code.
  bool jit;
};

Pattern::Pattern(std::string_view regex) {
  // PCRE2's own `\s` has U+180E as well.
  const std::string source =
      absl::StrReplaceAll(regex, {{R"(\s)", R"(\p{WSpace})"}, {R"(\S)", R"(\P{WSpace})"}});
  int error = 0;
  PCRE2_SIZE where = 0;
  auto code = Own(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                                PCRE2_UTF | PCRE2_UCP | PCRE2_ANCHORED, &error, &where, nullptr),
                  pcre2_code_free);
  const bool jit = pcre2_jit_compile(code.get(), PCRE2_JIT_COMPLETE) == 0;
  auto context = Own(pcre2_match_context_create(nullptr), pcre2_match_context_free);
  // Stepping back through a long run of spaces would pass the usual limit.
  pcre2_set_match_limit(context.get(), UINT32_MAX);
  compiled_ = std::make_shared<const Compiled>(std::move(code), std::move(context), jit);
}

size_t Pattern::Scan(std::string_view text, absl::FunctionRef<void(std::string_view)> take) const {
  const auto data = Own(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const PCRE2_SIZE* const span = pcre2_get_ovector_pointer(data.get());
  const auto match = compiled_->jit ? pcre2_jit_match : pcre2_match;
  size_t at = 0;
  while (at < text.size() &&
         match(compiled_->code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at,
               PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, data.get(), compiled_->context.get()) >= 0) {
    take(text.substr(at, span[1] - at));
    at = span[1];
  }
  return at;
}

}  // namespace lockstep
