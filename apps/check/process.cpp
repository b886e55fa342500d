// The output goes to memory files, which unlike pipes never fill up.
#include "check/process.hpp"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <sstream>
#include <thread>

namespace weft::apps::check {
namespace {

constexpr std::chrono::minutes longest_step{2};

File memory_file() { return File{checked(memfd_create("weft-check", MFD_CLOEXEC), "make", "a memory file")}; }

std::string text_of(const File& file) {
  std::string text(256 << 10, '\0');
  text.resize(static_cast<std::size_t>(std::max<ssize_t>(pread(*file, text.data(), text.size(), 0), 0)));
  return text;
}

std::string last_words(std::string text) {
  constexpr std::size_t most = 400;
  text.erase(text.find_last_not_of(" \n") + 1);
  text.erase(0, text.find_first_not_of(" \n"));
  std::ranges::replace(text, '\n', ' ');
  return text.size() > most ? "..." + text.substr(text.size() - most) : text;
}

}  // namespace

bool is_installed(const std::string& program) {
  const char* path = std::getenv("PATH");  // NOLINT(concurrency-mt-unsafe): nothing here sets a variable.
  std::istringstream folders{path != nullptr ? path : ""};
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (access(folder.append("/").append(program).c_str(), X_OK) == 0) return true;
  }
  return false;
}

Process::Process(Words command) : out_(memory_file()), err_(memory_file()) {
  command.insert(command.begin(), "/usr/bin/env");
  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
  const pid_t parent = getpid();
  pid_ = checked(fork(), "start", command[1]);
  if (pid_ != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() == parent && dup2(*out_, STDOUT_FILENO) >= 0 && dup2(*err_, STDERR_FILENO) >= 0)
    execv(arguments[0], arguments.data());
  _exit(127);
}

Process::~Process() {
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

bool Process::await(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + longest_step;
  for (;;) {
    if (pid_ != 0 && waitpid(pid_, &status_, WNOHANG) == pid_) pid_ = 0;
    if (condition()) return true;
    if (pid_ == 0 || std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds{2});
  }
}

std::string Process::finish() {
  if (!await([this] { return has_ended(); })) return std::string{hang_text} + complaint();
  if (WIFSIGNALED(status_)) return "signal " + std::to_string(WTERMSIG(status_)) + " ended it. " + complaint();
  if (status_ == 0) return {};
  const std::string words = complaint().empty() ? last_words(output()) : complaint();
  return words.empty() ? "its exit status was " + std::to_string(WEXITSTATUS(status_)) : words;
}

std::string Process::output() const { return text_of(out_); }
std::string Process::complaint() const { return last_words(text_of(err_)); }

}  // namespace weft::apps::check
