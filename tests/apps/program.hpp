// Runs one of the project's programs as a user would, and looks at what it printed.
#pragma once

#include <gtest/gtest.h>
#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "support/scratch_folder.hpp"

namespace weft::test {

/// `NAME=value` entries. They replace all of the test's own WEFT_* variables.
using Variables = std::vector<std::string>;

struct Finished {
  int status = 0;  ///< The exit status, or minus the signal.
  std::string out;
  std::string err;
};

/// Killed if it is still running when the test lets go of it.
class Program {
 public:
  /// `arguments` is split at spaces.
  Program(const std::string& path, const std::string& arguments, const Variables& variables = {});
  Program(const std::string& path, std::vector<std::string> words, const Variables& variables = {});
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program();

  /// Each of these throws if the program takes so long that it must be hanging.
  Finished finish();
  /// Waits until it has printed `count` whole lines, and returns the last of them.
  std::string await_line(std::size_t count);

  void kill();
  [[nodiscard]] pid_t pid() const { return pid_; }

 private:
  [[nodiscard]] std::string printed(const std::string& stream) const;

  ScratchFolder folder_;
  pid_t pid_ = 0;
};

/// Asks until it does, or until so much time has passed that it never will.
bool comes_true(const std::function<bool()>& condition);

/// The `weft` command beside this test program, wherever the two have been copied to.
std::string weft_path();
/// Runs the `weft` command to its end.
Finished weft_command(const std::string& arguments, const Variables& variables = {});

/// `weft perf`, waiting for a client on a port of its own choice.
struct PerfServer : Program {
  explicit PerfServer(const std::string& arguments = "", const Variables& variables = {});
  std::string port;
};

/// Status 0, and nothing on stderr.
::testing::AssertionResult ran_cleanly(const Finished& finished);
/// Status 1, and one line on stderr that contains `words`.
::testing::AssertionResult refused(const Finished& finished, const std::string& words);

std::vector<std::string> split(const std::string& text, char separator = '\n');
/// The fields of a flat JSON object, with strings unquoted. Throws if `line` is anything else.
std::map<std::string, std::string> json_fields(const std::string& line);

}  // namespace weft::test
