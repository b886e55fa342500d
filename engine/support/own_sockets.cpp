// The list of this process's sockets, and taking them from a child.
#include "engine/support/own_sockets.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "engine/support/fork.hpp"
#include "engine/support/this_thread.hpp"

namespace weft::detail {
namespace {

constexpr int own_socket_flags = SOCK_CLOEXEC | SOCK_NONBLOCK;

struct OwnSocket {
  enum class Kind : std::uint8_t { none, of_thread, of_inline_worker, lent };
  Kind kind = Kind::none;
  ino_t inode = 0;  // A child may close a number behind Weft's back, and open something else under it.
};

/// Held while a socket is opened or closed, so that a child's list is exact.
constinit ProcessMutex own_sockets_mutex;
/// By descriptor. Never freed: a detached thread may close a socket while the process exits.
constinit std::vector<OwnSocket>* own_sockets = nullptr;
constinit thread_local bool is_keeping_sockets = false;

ino_t socket_inode(int number) noexcept {
  struct stat status{};
  return ::fstat(number, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

/// Says whether there were any.
bool relabel_sockets(OwnSocket::Kind from, OwnSocket::Kind to) noexcept {
  const std::scoped_lock lock{own_sockets_mutex};
  bool has_any = false;
  for (std::size_t index = 0; own_sockets != nullptr && index < own_sockets->size(); ++index) {
    OwnSocket& socket = (*own_sockets)[index];
    has_any |= socket.kind == from;
    if (socket.kind == from) socket.kind = to;
  }
  return has_any;
}

/// The numbers stay taken, since the child may yet run the destructors that close them.
void disown_sockets(OwnSocket::Kind kind) noexcept {
  const std::scoped_lock lock{own_sockets_mutex};
  int blank = -1;
  for (int number = 0; own_sockets != nullptr && std::cmp_less(number, own_sockets->size()); ++number) {
    OwnSocket& socket = (*own_sockets)[static_cast<std::size_t>(number)];
    if (socket.kind != kind || std::exchange(socket, {}).inode != socket_inode(number)) continue;
    int source = blank >= 0 ? blank : ::socket(AF_UNIX, SOCK_STREAM | own_socket_flags, 0);
    if (source < 0) {  // The table is full.
      ::close(number);
      source = ::socket(AF_UNIX, SOCK_STREAM | own_socket_flags, 0);
    }
    if (source != number) ::dup3(source, number, O_CLOEXEC);
    if (source != number && blank < 0) ::close(source);
    if (blank < 0 && source >= 0) blank = number;
  }
}

/// Time is counted in steps, so that a child which was stopped or starved is not blamed for it.
void end_loan_in_time(pid_t parent, pid_t parents_session) noexcept {
  constexpr std::chrono::milliseconds step{5};
  constexpr int steps_with_parent = 200, steps_as_orphan = 10, steps_as_daemon = 2000;
  const auto wait_while = [&](int steps, auto holds) {
    for (; steps != 0 && holds() && relabel_sockets(OwnSocket::Kind::lent, OwnSocket::Kind::lent); --steps)
      std::this_thread::sleep_for(step);
  };
  wait_while(steps_with_parent, [&] { return ::getppid() == parent; });
  wait_while(steps_as_orphan, [&] { return ::getppid() != parent; });
  wait_while(steps_as_daemon, [&] { return ::getppid() != parent && ::getsid(0) != parents_session; });
  disown_sockets(OwnSocket::Kind::lent);
}

template <class Open>
Fd list_own_socket(Open open) {
  Fd socket;  // Before the lock, which closing it takes too.
  const std::scoped_lock lock{own_sockets_mutex};
  const int number = open();
  if (number < 0) return socket;
  socket = Fd{number};
  const auto index = static_cast<std::size_t>(number);
  if (own_sockets == nullptr) own_sockets = new std::vector<OwnSocket>;
  if (index >= own_sockets->size()) own_sockets->resize(2 * index + 64);
  const bool is_of_thread = is_keeping_sockets || ThisThread::is_borrowing();
  (*own_sockets)[index] = {is_of_thread ? OwnSocket::Kind::of_thread : OwnSocket::Kind::of_inline_worker,
                           socket_inode(number)};
  return socket;
}

}  // namespace

void keep_sockets_of_this_thread() noexcept { is_keeping_sockets = true; }

void keep_lent_sockets() noexcept { relabel_sockets(OwnSocket::Kind::lent, OwnSocket::Kind::of_inline_worker); }

void disown_sockets_in_child(pid_t parent, pid_t parents_session) noexcept {
  // A daemon that forks twice has left the session already, so the first parent's is the one that counts.
  static constinit pid_t lenders_session = 0;
  disown_sockets(OwnSocket::Kind::of_thread);
  const bool was_lent = relabel_sockets(OwnSocket::Kind::lent, OwnSocket::Kind::lent);
  if (!relabel_sockets(OwnSocket::Kind::of_inline_worker, OwnSocket::Kind::lent) && !was_lent) return;
  if (!was_lent) lenders_session = parents_session;
#ifndef WEFT_THREAD_SANITIZER  // It allows no thread in a child.
  try {
    return start_thread("weft-fork", [parent, session = lenders_session] { end_loan_in_time(parent, session); })
        .detach();
  } catch (...) {
    // With nobody to end it, there is no loan.
  }
#else
  static_cast<void>(std::tuple{parent, lenders_session, &end_loan_in_time});
#endif
  disown_sockets(OwnSocket::Kind::lent);
}

Fd open_own_socket(int family, int type) {
  return list_own_socket([=] { return ::socket(family, type | own_socket_flags, 0); });
}

Fd accept_own_socket(int listener) {
  return list_own_socket([=] { return ::accept4(listener, nullptr, nullptr, own_socket_flags); });
}

void close_descriptor(int number) noexcept {
  const auto index = static_cast<std::size_t>(number);
  std::unique_lock lock{own_sockets_mutex};
  const bool is_listed = own_sockets != nullptr && index < own_sockets->size() &&
                         std::exchange((*own_sockets)[index], {}).kind != OwnSocket::Kind::none;
  if (!is_listed) lock.unlock();  // Closing a large memory file takes long.
  ::close(number);
}

}  // namespace weft::detail
