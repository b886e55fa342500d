// The child reports through a pipe: first its port, or 0 if it never listened, then its error if it has one.
#include "common/two_processes.hpp"

#include <weft/error.hpp>

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <iostream>
#include <stdexcept>
#include <string>

namespace weft::apps {
namespace {

[[noreturn]] void be_child(const std::function<void(const Announce&)>& server, pid_t parent, int pipe) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);  // The parent died before the line above.

  const auto report = [pipe](const void* data, std::size_t size) {
    if (write(pipe, data, size) < 0) _exit(1);
  };
  bool announced = false;
  const Announce announce = [&](std::uint16_t port) {
    report(&port, sizeof port);
    announced = true;
  };
  try {
    server(announce);
    _exit(0);
  } catch (const std::exception& error) {
    if (!announced) announce(0);
    const std::string_view message = error.what();
    report(message.data(), message.size());
    _exit(1);
  }
}

class Child {
 public:
  explicit Child(const std::function<void(const Announce&)>& server) {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) throw std::system_error{errno, std::generic_category(), "pipe"};
    std::cout.flush();  // Or the child would inherit the unwritten output.
    const pid_t parent = getpid();
    pid_ = fork();
    if (pid_ == 0) be_child(server, parent, ends[1]);
    const int fork_error = errno;
    close(ends[1]);
    pipe_ = ends[0];
    if (pid_ < 0) {
      close(pipe_);
      throw std::system_error{fork_error, std::generic_category(), "cannot start the second process"};
    }
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (pid_ > 0) {
      kill(pid_, SIGKILL);
      waitpid(pid_, nullptr, 0);
    }
    close(pipe_);
  }

  std::uint16_t port() {
    std::uint16_t port = 0;
    if (read(pipe_, &port, sizeof port) == sizeof port && port != 0) return port;
    join();
    throw std::runtime_error{"the second process ended before it listened"};
  }

  [[nodiscard]] bool ends_soon() const {
    constexpr int patience_ms = 2000;
    pollfd ending{.fd = pipe_, .events = POLLIN, .revents = 0};
    return poll(&ending, 1, patience_ms) == 1;
  }

  /// Waits for the child, and throws if it failed.
  void join() {
    std::string message;
    std::array<char, 512> piece{};
    for (ssize_t size = 0; (size = read(pipe_, piece.data(), piece.size())) > 0;) {
      message.append(piece.data(), static_cast<std::size_t>(size));
    }
    int status = 0;
    waitpid(pid_, &status, 0);
    pid_ = 0;
    if (!message.empty()) throw std::runtime_error{message};
    if (WIFSIGNALED(status)) {
      throw std::runtime_error{"the second process was ended by signal " + std::to_string(WTERMSIG(status))};
    }
    if (status != 0) {
      throw std::runtime_error{"the second process exited with status " + std::to_string(WEXITSTATUS(status))};
    }
  }

 private:
  pid_t pid_ = 0;
  int pipe_ = -1;
};

}  // namespace

void run_two_processes(const std::function<void(const Announce&)>& server,
                       const std::function<void(std::uint16_t port)>& client) {
  Child child{server};
  try {
    client(child.port());
  } catch (const Exception& error) {
    // That the server went away is only the symptom.
    if ((error.code() == Errc::closed || error.code() == Errc::peer_lost) && child.ends_soon()) child.join();
    throw;
  }
  child.join();
}

}  // namespace weft::apps
