// Fills a protobuf message from a parsed document, by reflection.
#pragma once

#include "common/job/document.h"
#include "common/job/problems.h"
#include "google/protobuf/message.h"

namespace lockstep {

// Fields go by their snake_case or camelCase name, and null is the same as leaving one out. What
// does not fit is reported and skipped; a list keeps an empty element in its place.
JobProblems DecodeDocument(const DocumentNode& root, google::protobuf::Message& message);

}  // namespace lockstep
