// Holds a tokenizer against the cases that reference.py has recorded from the `tokenizers` library.
#pragma once

#include <string>

#include "common/tokenizer/tokenizer.h"

namespace lockstep {

// Fails the test unless ids and decoded texts are equal, also when each text is cut at every place
// that LastCut offers. Gives the mean number of bytes between those places.
double ExpectSameAsLibrary(const Tokenizer& tokenizer, const std::string& cases_file);

}  // namespace lockstep
