// A program's output goes to files, so that it can never block on a full pipe.
#include "apps/program.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <regex>
#include <sstream>
#include <thread>

namespace weft::test {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

::testing::AssertionResult judge(bool good, const Finished& finished) {
  return ::testing::AssertionResult{good} << "status " << finished.status << "\nstdout:\n"
                                          << finished.out << "stderr:\n"
                                          << finished.err;
}

}  // namespace

bool comes_true(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes{2};
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds{2});
  }
  return true;
}

Program::Program(const std::string& path, const std::string& arguments, const Variables& variables)
    : Program(path, split(arguments, ' '), variables) {}

Program::Program(const std::string& path, std::vector<std::string> words, const Variables& variables) {
  words.insert(words.begin(), path);
  Variables environment = variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view inherited{*entry};
    const auto replaces_it = [name = inherited.substr(0, inherited.find('=') + 1)](const std::string& variable) {
      return variable.starts_with(name);
    };
    if (!inherited.starts_with("WEFT_") && std::ranges::none_of(variables, replaces_it))
      environment.emplace_back(inherited);
  }

  const std::string out = folder_.write("out", "");
  const std::string err = folder_.write("err", "");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, out.c_str(), O_WRONLY | O_APPEND, 0);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, err.c_str(), O_WRONLY | O_APPEND, 0);
  const int error =
      posix_spawn(&pid_, path.c_str(), &actions, nullptr, pointers_to(words).data(), pointers_to(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error{error, std::generic_category(), path};
}

Program::~Program() { kill(); }

void Program::kill() {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
  pid_ = 0;
}

Finished Program::finish() {
  int status = 0;
  if (!comes_true([&] { return waitpid(pid_, &status, WNOHANG) == pid_; })) {
    throw std::runtime_error{"the program hangs, having printed:\n" + printed("out") + printed("err")};
  }
  pid_ = 0;
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), printed("out"), printed("err")};
}

std::string Program::await_line(std::size_t count) {
  std::vector<std::string> lines;
  comes_true([&] {
    const std::string out = printed("out");
    lines = split(out.substr(0, out.rfind('\n') + 1));
    return lines.size() >= count || !printed("err").empty();
  });
  if (lines.size() < count) throw std::runtime_error{"a line is missing from:\n" + printed("out") + printed("err")};
  return lines[count - 1];
}

std::string Program::printed(const std::string& stream) const {
  std::ostringstream text;
  text << std::ifstream{folder_.path() + '/' + stream}.rdbuf();
  return text.str();
}

std::string weft_path() {
  const std::filesystem::path name = std::filesystem::path{WEFT_COMMAND}.filename();
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
}

Finished weft_command(const std::string& arguments, const Variables& variables) {
  return Program{weft_path(), arguments, variables}.finish();
}

PerfServer::PerfServer(const std::string& arguments, const Variables& variables)
    : Program(weft_path(), "perf -p 0 " + arguments, variables), port(split(await_line(1), ':').back()) {}

::testing::AssertionResult ran_cleanly(const Finished& finished) {
  return judge(finished.status == 0 && finished.err.empty(), finished);
}

::testing::AssertionResult refused(const Finished& finished, const std::string& words) {
  return judge(finished.status == 1 && split(finished.err).size() == 1 && finished.err.starts_with("weft: ") &&
                   finished.err.find(words) != std::string::npos,
               finished)
         << "expected one line with: " << words;
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream{text};
  for (std::string part; std::getline(stream, part, separator);) {
    if (!part.empty()) parts.push_back(part);
  }
  return parts;
}

std::map<std::string, std::string> json_fields(const std::string& line) {
  static const std::regex field{R"re(([{,])"(\w+)":(?:"([^"\\]*)"|((?:0|[1-9]\d*)(?:\.\d+)?|true|false)))re"};
  std::map<std::string, std::string> fields;
  std::string rest = line;
  for (std::smatch found; std::regex_search(rest, found, field, std::regex_constants::match_continuous);) {
    if ((found[1] == "{") != fields.empty()) break;
    fields[found[2]] = found[3].str() + found[4].str();
    rest = found.suffix();
  }
  if (rest != "}" && rest != "}\n") throw std::runtime_error{"not a flat JSON object: " + line};
  return fields;
}

}  // namespace weft::test
