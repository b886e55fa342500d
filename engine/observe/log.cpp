// Passing a log line to the sink of its context.
#include "engine/observe/log.hpp"

#include <algorithm>

#include "engine/support/log_sink.hpp"

namespace weft::detail {

void write_log(const Config& config, LogLevel level, std::string text) {
  // A line may quote a peer, which must not be able to forge another or to steer a terminal.
  std::ranges::replace_if(text, [](unsigned char letter) { return letter < ' ' || letter == 0x7f; }, ' ');
  if (!config.log_sink) return print_log_line(text);
  config.log_sink->write(level, std::move(text));
}

bool has_log_callback(const Config& config) noexcept { return config.log_sink && config.log_sink->has_callback(); }

}  // namespace weft::detail
