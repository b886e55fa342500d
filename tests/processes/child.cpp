// Starting, signalling and reaping children.
#include "processes/child.hpp"

#include "support/wait.hpp"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <system_error>
#include <thread>

namespace weft::test {
namespace {

constexpr std::string_view role_flag = "--role";
constexpr int channel_descriptor = 3;
/// Longer than any one wait in a child, so that a child that hangs gets to say where.
constexpr auto child_patience = 2 * patience;

std::vector<Role>& roles() {
  static std::vector<Role> all;
  return all;
}

std::array<int, 2> socket_pair(int type) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "socketpair");
  }
  return ends;
}

/// Starts `command`, and hands `socket` over to it under each of these numbers.
pid_t spawn(std::vector<std::string> command, int socket, std::initializer_list<int> numbers) {
  std::vector<char*> arguments(command.size() + 1);
  for (std::size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  for (const int number : numbers) ::posix_spawn_file_actions_adddup2(&actions, socket, number);
  pid_t pid = -1;
  const int error = ::posix_spawnp(&pid, arguments[0], &actions, nullptr, arguments.data(), environ);
  ::posix_spawn_file_actions_destroy(&actions);
  ::close(socket);
  if (error != 0) throw std::system_error(error, std::generic_category(), command[0]);
  return pid;
}

/// Empty once the other end has finished.
std::string receive(int socket) {
  std::string text(std::size_t{64} * 1024, '\0');
  const ssize_t size = TEMP_FAILURE_RETRY(::recv(socket, text.data(), text.size(), 0));
  text.resize(size > 0 ? static_cast<std::size_t>(size) : 0);
  return text;
}

std::string ending(int status) {
  return WIFEXITED(status) ? "exited with status " + std::to_string(WEXITSTATUS(status))
                           : "died of signal " + std::to_string(WTERMSIG(status));
}

int exit_status() { return ::testing::UnitTest::GetInstance()->Failed() ? 1 : 0; }

}  // namespace

Channel::~Channel() { ::close(socket_); }

void Channel::tell(std::string_view text) const {
  // The newline keeps an empty text apart from the end of the channel.
  const std::string line = std::string{text} + '\n';
  if (TEMP_FAILURE_RETRY(::send(socket_, line.data(), line.size(), MSG_NOSIGNAL)) < 0) {
    throw std::system_error(errno, std::generic_category(), "telling the other process \"" + std::string{text} + '"');
  }
}

std::string Channel::hear() const {
  if (!any_has_news({this}, child_patience)) throw std::runtime_error("the other process is silent");
  if (std::optional<std::string> text = next_command()) return *text;
  throw std::runtime_error("the other process has ended");
}

bool Channel::any_has_news(const std::vector<const Channel*>& channels, std::chrono::nanoseconds longest) {
  std::vector<pollfd> readable;
  readable.reserve(channels.size());
  for (const Channel* channel : channels) readable.push_back({.fd = channel->socket_, .events = POLLIN, .revents = 0});
  const timespec limit{.tv_sec = longest / 1s, .tv_nsec = (longest % 1s).count()};
  return TEMP_FAILURE_RETRY(::ppoll(readable.data(), readable.size(), &limit, nullptr)) > 0;
}

std::optional<std::string> Channel::next_command() const {
  std::string line = receive(socket_);
  if (line.empty()) return std::nullopt;
  line.pop_back();
  return line;
}

void Channel::await(std::string_view expected) const {
  if (const std::string text = hear(); text != expected) {
    throw std::runtime_error("the other process said \"" + text + "\", not \"" + std::string{expected} + '"');
  }
}

void Channel::await_finish() const { EXPECT_EQ(next_command(), std::nullopt); }

std::size_t add_role(Role role) noexcept {
  roles().push_back(role);
  return roles().size() - 1;
}

std::optional<int> play_role(int argc, char** argv) {
  if (argc != 4 || argv[1] != role_flag) return std::nullopt;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  // The parent may have died before that took effect. One outside this PID namespace shows as 0.
  if (::getppid() != std::stoi(argv[3]) && ::getppid() != 0) return 1;
  ::fcntl(channel_descriptor, F_SETFD, FD_CLOEXEC);
  try {
    roles().at(std::stoul(argv[2]))(Channel{channel_descriptor});
  } catch (const std::exception& exception) {
    ADD_FAILURE() << "a child threw: " << exception.what();
  }
  return exit_status();
}

void exit_abruptly() {
  std::fflush(nullptr);
  // As a system call, since a sanitizer's own _exit complains of the threads that are left running.
  ::syscall(SYS_exit_group, exit_status());
  __builtin_unreachable();
}

std::optional<std::string> failure_of(const std::vector<std::string>& command) {
  const auto [ours, theirs] = socket_pair(SOCK_STREAM);
  const Channel closer{ours};
  pid_t pid = -1;
  try {
    pid = spawn(command, theirs, {STDOUT_FILENO, STDERR_FILENO});
  } catch (const std::system_error& error) {
    return error.what();
  }
  std::string output;
  for (std::string more; !(more = receive(ours)).empty();) output += more;
  int status = 0;
  TEMP_FAILURE_RETRY(::waitpid(pid, &status, 0));
  if (status == 0) return std::nullopt;
  return command[0] + ' ' + ending(status) + ": " + output;
}

void Child::start(std::size_t role, const std::vector<std::string>& launcher) {
  std::vector<std::string> command = launcher;
  command.insert(command.end(), {std::filesystem::read_symlink("/proc/self/exe"), std::string{role_flag},
                                 std::to_string(role), std::to_string(::getpid())});
  const auto [ours, theirs] = socket_pair(SOCK_SEQPACKET);
  socket_ = ours;
  std::fflush(nullptr);
  pid_ = spawn(std::move(command), theirs, {channel_descriptor});
}

Child::~Child() {
  if (std::uncaught_exceptions() > 0 || ::testing::Test::HasFailure()) {
    kill();
  } else {
    finish();
  }
}

void Child::finish() {
  if (pid_ < 0) return;
  // Only a stopped child is continued: SIGCONT would cancel the stop that LeakSanitizer waits for as a process exits.
  std::string facts;
  std::getline(std::ifstream{"/proc/" + std::to_string(pid_) + "/stat"}, facts);
  if (facts.find(") T ") != std::string::npos) resume();
  ::shutdown(socket_, SHUT_WR);
  std::optional<int> status = next_status(WUNTRACED);
  for (; status && WIFSTOPPED(*status); status = next_status(WUNTRACED)) resume();
  if (status) {
    if (*status != 0) ADD_FAILURE() << "a child " << ending(*status);
  } else {
    ADD_FAILURE() << "a child did not come to an end";
    kill();
  }
}

void Child::kill() {
  if (pid_ < 0) return;
  ::kill(pid_, SIGKILL);
  const std::optional<int> status = next_status(0);
  if (status && *status != SIGKILL) ADD_FAILURE() << "a child " << ending(*status) << " before it could be killed";
}

void Child::stop() {
  if (pid_ > 0) ::kill(pid_, SIGSTOP);
  await_stop();
}

void Child::await_stop() {
  const std::optional<int> status = next_status(WUNTRACED);
  if (!status) throw std::runtime_error("a child did not stop");
  if (!WIFSTOPPED(*status)) throw std::runtime_error("a child " + ending(*status) + " instead of stopping");
}

void Child::resume() const {
  if (pid_ > 0) ::kill(pid_, SIGCONT);
}

std::optional<int> Child::next_status(int options) {
  const auto deadline = std::chrono::steady_clock::now() + child_patience;
  while (pid_ > 0 && std::chrono::steady_clock::now() < deadline) {
    if (int status = 0; ::waitpid(pid_, &status, options | WNOHANG) == pid_) {
      if (!WIFSTOPPED(status)) pid_ = -1;
      return status;
    }
    std::this_thread::sleep_for(500us);
  }
  return std::nullopt;
}

}  // namespace weft::test
