// Another program, whose output is kept. A crash or a hang of one step then costs only that step.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "common/file.hpp"

namespace weft::apps::check {

using Words = std::vector<std::string>;

/// How a failure begins if it is for time.
inline constexpr std::string_view hang_text = "it did not end within two minutes. ";

/// Whether a folder of PATH has it.
bool is_installed(const std::string& program);

/// It outlives neither this object nor this process.
class Process {
 public:
  /// As for `env`: any `NAME=value` words, then the program and its arguments.
  explicit Process(Words command);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  /// Waits until `condition` holds, and says whether it does. It gives up once the program has ended, or must be
  /// hanging.
  bool await(const std::function<bool()>& condition);
  [[nodiscard]] bool has_ended() const { return pid_ == 0; }
  /// Waits for its end. Returns why it failed, in one line, or nothing.
  std::string finish();

  [[nodiscard]] std::string output() const;
  /// Its last words on standard error.
  [[nodiscard]] std::string complaint() const;

 private:
  File out_;
  File err_;
  pid_t pid_ = 0;
  int status_ = 0;
};

}  // namespace weft::apps::check
