// Orders and reports in words, for traces and verdicts.
#pragma once

#include "checker/model.hpp"

#include <sstream>

namespace weft::checker {

std::string_view name_of(NodeIndex node);
std::string_view message_of(const Report& report);

void describe(std::ostream& stream, const Call& call);
void describe(std::ostream& stream, const Report& report);
void describe(std::ostream& stream, const Stamps& stamps);
void describe(std::ostream& stream, const auto& other) { stream << other; }

std::string in_words(const auto&... parts) {
  std::ostringstream stream;
  (describe(stream, parts), ...);
  return stream.str();
}

}  // namespace weft::checker
