// Log lines, to the context's callback or to standard error.
#pragma once

#include "engine/settings/config.hpp"
#include "engine/support/system.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {

void write_log(const Config& config, LogLevel level, std::string text);
[[nodiscard]] bool has_log_callback(const Config& config) noexcept;

template <class... Parts>
void log(const Config& config, LogLevel level, const Parts&... parts) {
  if (level <= config.log) write_log(config, level, concat(parts...));
}

/// For a loss, a refusal or a fallback, which futures and metrics report too. It is a warning to a callback, but
/// standard error is the host's, and gets it only from `info` on.
template <class... Parts>
void log_trouble(const Config& config, const Parts&... parts) {
  if (config.log >= LogLevel::info || has_log_callback(config)) log(config, LogLevel::warning, parts...);
}

}  // namespace weft::detail
