// A sample's server in the background, and ways to make and compare files.
#pragma once

#include <gmock/gmock.h>
#include <sys/stat.h>

#include <csignal>
#include <sstream>

#include "apps/program.hpp"
#include "common/file.hpp"
#include "support/call_gate.hpp"
#include "support/pattern.hpp"

namespace weft::test {

using Words = std::vector<std::string>;

/// A `weft` subcommand that listens on a port of its own choice, and says which in its first line.
class SampleServer {
 public:
  explicit SampleServer(Words words, const Variables& variables = {}, CallGate* gate = nullptr) {
    words.insert(words.end(), {"--listen", "127.0.0.1:0"});
    const auto start = [&] { program_.emplace(weft_path(), words, variables); };
    gate != nullptr ? gate->guard(start) : start();
    address = split(program_->await_line(1), ' ').back();
  }

  Program* operator->() { return &*program_; }
  /// Asks it to stop, and lets it, so that a sanitizer has its say.
  Finished stop() {
    ::kill(program_->pid(), SIGTERM);
    Finished finished = program_->finish();
    EXPECT_EQ(finished.status, 0) << finished.err;
    return finished;
  }

  std::string address;

 private:
  std::optional<Program> program_;
};

inline Finished run_weft(const Words& words, const Variables& variables = {}) {
  return Program{weft_path(), words, variables}.finish();
}

inline std::string patterned_text(std::size_t size, std::uint64_t seed) {
  std::string text(size, '\0');
  fill(std::as_writable_bytes(std::span{text}), seed);
  return text;
}

inline std::string content_of(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream{path, std::ios::binary}.rdbuf();
  return text.str();
}

/// Of everything beneath a folder, hidden or not: its type and mode, and a hash of its content or link.
inline std::map<std::string, std::string> survey_of(const std::string& folder, bool with_times = false) {
  std::map<std::string, std::string> survey;
  for (const auto& entry : std::filesystem::recursive_directory_iterator{folder}) {
    struct stat facts{};
    lstat(entry.path().c_str(), &facts);
    std::ostringstream text;
    text << std::oct << facts.st_mode << std::dec << ' ';
    if (S_ISLNK(facts.st_mode)) text << read_symlink(entry.path());
    if (S_ISREG(facts.st_mode)) text << facts.st_size << ' ' << std::hash<std::string>{}(content_of(entry.path()));
    if (with_times) text << ' ' << facts.st_mtim.tv_sec << '.' << facts.st_mtim.tv_nsec;
    survey[entry.path().string().substr(folder.size())] = text.str();
  }
  return survey;
}

}  // namespace weft::test
