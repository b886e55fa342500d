// A context's trace on disk: a JSON array of Chrome's trace events.
//
// Each write ends with the closing bracket, and the next one writes over it. So the file is whole JSON at any time,
// also after a crash.
#pragma once

#include <weft/detail/pooled.hpp>

#include <sys/types.h>

#include <atomic>
#include <mutex>

#include "engine/settings/config.hpp"
#include "engine/support/system.hpp"

namespace weft::detail {

/// `text` as a JSON string, with its quotes.
void append_json_string(std::string& json, std::string_view text);

class TraceFile : Immovable {
 public:
  /// Makes a file that nobody else has, by the name that `WEFT_TRACE` gives or one like it. Throws
  /// `Errc::invalid_setting` if it cannot.
  explicit TraceFile(const Config& config);
  /// Removes or empties the file, unless a worker has called `keep`.
  ~TraceFile();
  void keep() noexcept { is_kept_ = true; }

  /// Any thread may call. Each event has a comma before it. False once the file is full or has failed.
  bool append(std::string& events);

  [[nodiscard]] const std::string& path() const noexcept { return path_; }
  [[nodiscard]] pid_t process() const noexcept { return process_; }

 private:
  bool try_take(const std::string& path);
  /// Returns why it failed, or nothing.
  std::string write(std::string& events);

  const Config& config_;
  pid_t process_;
  std::string path_;
  bool was_there_ = false;
  std::atomic<bool> is_kept_{false};
  std::mutex mutex_;
  Fd file_;
  std::uint64_t end_ = 0;  // Where the closing bracket is.
};

}  // namespace weft::detail
