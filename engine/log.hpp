// Log lines, to standard error.
#pragma once

#include <cstdio>

#include "engine/config.hpp"
#include "engine/system.hpp"
#include "engine/text.hpp"

namespace weft::detail {

template <class... Parts>
void log(const Config& config, LogLevel level, const Parts&... parts) {
  if (level > config.log) return;
  const QuietWrites quiet;
  static_cast<void>(std::fputs(concat("weft: ", parts..., "\n").c_str(), stderr));
}

}  // namespace weft::detail
