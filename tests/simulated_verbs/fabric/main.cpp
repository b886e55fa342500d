// Runs a command on simulated RDMA cards, and plays those cards until it ends.
#include <poll.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <system_error>

#include "fabric/world.hpp"

namespace weft::simulated_verbs {
namespace {

constexpr int cannot_run = 77;

int checked(long result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return static_cast<int>(result);
}

/// Takes the options off the front of `words`. Empty if they are wrong.
std::optional<Fabric> fabric_from(std::span<char*>& words, unsigned& gpus) {
  Fabric fabric;
  bool is_ethernet = true;
  for (; !words.empty() && words[0][0] == '-'; words = words.subspan(1)) {
    const std::string_view option = words[0];
    if (option == "--infiniband") {
      is_ethernet = false;
      continue;
    }
    if ((option != "--cards" && option != "--gpus" && option != "--hostile") || words.size() < 2) return std::nullopt;
    words = words.subspan(1);
    const std::uint64_t number = std::stoull(words[0]);
    if (option == "--cards") {
      fabric.card_count = static_cast<unsigned>(std::min<std::uint64_t>(number, max_cards));
    } else if (option == "--gpus") {
      gpus = static_cast<unsigned>(std::min<std::uint64_t>(number, 4));
    } else {
      fabric.liberties = {.delays_requests = true, .delays_writes = true, .hides_gpu_writes = true, .seed = number};
    }
  }
  for (std::uint8_t number = 0; Card& card : fabric.cards) {
    card.is_ethernet = is_ethernet;
    card.lid = ++number;
    card.ip = {198, 51, 100, number};
  }
  return words.empty() ? std::nullopt : std::optional{fabric};
}

// NOLINTBEGIN(concurrency-mt-unsafe): there is one thread.
pid_t start_command(std::span<char*> words) {
  const pid_t child = checked(::fork(), "fork");
  if (child != 0) return child;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  const char* others = std::getenv("LD_LIBRARY_PATH");
  const std::string path = SIMULATED_VERBS_FOLDER + (others != nullptr ? ':' + std::string{others} : "");
  ::setenv("LD_LIBRARY_PATH", path.c_str(), 1);
  ::execvp(words[0], words.data());
  std::perror(words[0]);
  std::_Exit(127);
}
// NOLINTEND(concurrency-mt-unsafe)

class Server {
 public:
  Server() {
    checked(::bind(listener_.get(), reinterpret_cast<const sockaddr*>(&fabric_address), sizeof fabric_address), "bind");
    checked(::listen(listener_.get(), SOMAXCONN), "listen");
    watch(listener_);
  }

  void serve_until_end_of(pid_t command) {
    const File ended{checked(::syscall(SYS_pidfd_open, command, 0), "pidfd_open")};
    watch(ended);
    std::array<epoll_event, 64> events{};
    for (;; next_ = move_traffic()) {
      const int count = wait(events);
      for (const epoll_event& event : std::span{events}.first(static_cast<std::size_t>(std::max(count, 0)))) {
        if (event.data.fd == ended.get()) return;
        event.data.fd == listener_.get() ? accept() : serve(world.clients.at(event.data.fd));
      }
    }
  }

 private:
  void watch(const File& file) const {
    epoll_event event{EPOLLIN, {.fd = file.get()}};
    checked(::epoll_ctl(poller_.get(), EPOLL_CTL_ADD, file.get(), &event), "epoll_ctl");
  }

  int wait(std::span<epoll_event> events) const {
    const bool is_idle = next_ == Time::max();
    if (const std::chrono::nanoseconds left = next_ - Clock::now(); !is_idle && left.count() > 0) {
      pollfd any{poller_.get(), POLLIN, 0};
      const timespec limit{left.count() / 1'000'000'000, left.count() % 1'000'000'000};
      ::ppoll(&any, 1, &limit, nullptr);
    }
    return ::epoll_wait(poller_.get(), events.data(), static_cast<int>(events.size()), is_idle ? -1 : 0);
  }

  void accept() const {
    File socket{checked(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept")};
    ucred peer{};
    socklen_t size = sizeof peer;
    checked(::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "SO_PEERCRED");
    watch(socket);
    const int descriptor = socket.get();
    world.clients.emplace(descriptor, Client{std::move(socket), peer.pid});
  }

  void serve(Client& client) {
    Order order;
    int file = -1;
    const ssize_t size = Packet{order, rest_.data(), sizeof rest_}.receive(client.socket.get(), file);
    if (size < 0) return forget(client);
    std::vector<std::byte> more;
    Answer answer =
        obey(client, order, std::as_bytes(std::span{rest_}).first(static_cast<std::size_t>(size)), File{file}, more);
    // Before the answer, since the poster may then spin on this process's core.
    if (std::holds_alternative<order::Post>(order)) move_traffic();
    Packet{answer, more.data(), more.size()}.send(client.socket.get());
  }

  File listener_{checked(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), "socket")};
  File poller_{checked(::epoll_create1(EPOLL_CLOEXEC), "epoll_create")};
  Time next_ = Time::max();
  std::array<Request, max_batch> rest_{};
  static_assert(sizeof rest_ >= sizeof(Fabric));
};

int run(std::span<char*> words) {
  unsigned gpus = 0;
  const std::optional<Fabric> fabric = fabric_from(words, gpus);
  if (!fabric) {
    std::cerr
        << "Usage: weft_simulated_fabric [--cards COUNT] [--gpus COUNT] [--infiniband] [--hostile SEED] COMMAND...\n";
    return 2;
  }
  if (!make_private_sysfs() || (gpus != 0 && !show_gpus_in_sysfs(gpus, fabric->card_count))) {
    std::cout << "Skipped: the simulated cards need a mount namespace, which this user may not make.\n";
    return cannot_run;
  }
  if (gpus != 0) ::setenv("SIMULATED_CUDA_GPUS", std::to_string(gpus).c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
  set_fabric(world.at_first = *fabric);
  Server server;
  const pid_t command = start_command(words);
  std::signal(SIGPIPE, SIG_IGN);
  if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }
  server.serve_until_end_of(command);
  int status = 0;
  checked(::waitpid(command, &status, 0), "waitpid");
  if (WIFSIGNALED(status)) return 128 + WTERMSIG(status);
  return WEXITSTATUS(status) == 0 && world.has_complained ? 1 : WEXITSTATUS(status);
}

}  // namespace
}  // namespace weft::simulated_verbs

int main(int argc, char** argv) try {
  return weft::simulated_verbs::run({argv + 1, argv + argc});
} catch (const std::exception& exception) {
  std::cerr << "weft_simulated_fabric: " << exception.what() << '\n';
  return 1;
}
