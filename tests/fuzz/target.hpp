// What each fuzz target defines. entry.cpp joins it to libFuzzer.
#pragma once

#include <source_location>
#include <string>
#include <string_view>
#include <vector>

#include "engine/support/containers.hpp"

namespace weft::fuzz {

/// Tries one input. A fault is a sanitizer's report, an exception that escapes, or a failed `require`.
void try_input(detail::Bytes input);
/// Inputs to start from. They are made by the library's own code where it can, so that they follow its formats.
std::vector<std::string> seeds();

/// Ends the run, and so has libFuzzer keep the input, unless `promise` holds.
void require(bool holds, std::string_view promise, std::source_location where = std::source_location::current());

inline std::string text_of(detail::Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

/// Parts an input into steps. Marks, unlike lengths, survive the insertion of bytes.
inline constexpr std::string_view step_mark = "\xF5\xA7";
std::vector<detail::Bytes> steps_in(detail::Bytes input, std::size_t most);

}  // namespace weft::fuzz
