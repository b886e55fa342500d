// The list of this process's sockets, and the fork handlers that take them from a child.
#include "engine/support/own_sockets.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <vector>

namespace weft::detail {
namespace {

constexpr int own_socket_flags = SOCK_CLOEXEC | SOCK_NONBLOCK;

/// Held while a socket is opened or closed, and across a fork, so that a child's list is exact.
constinit std::mutex own_sockets_mutex;
/// By descriptor. Never freed: a detached thread may close a socket while the process exits.
constinit std::vector<bool>* own_sockets = nullptr;
constinit thread_local bool is_keeping_sockets = false;

/// The numbers stay taken, since the child may yet run the destructors that close them.
void disown_sockets_in_child() noexcept {
  const int saved = errno;
  int blank = -1;
  for (std::size_t index = 0; own_sockets != nullptr && index < own_sockets->size(); ++index) {
    if (!(*own_sockets)[index]) continue;
    (*own_sockets)[index] = false;
    const int number = static_cast<int>(index);
    ::close(number);  // First, which makes room in a full table.
    const int source = blank >= 0 ? blank : ::socket(AF_UNIX, SOCK_STREAM | own_socket_flags, 0);
    if (source != number) ::dup3(source, number, O_CLOEXEC);
    if (source != number && blank < 0) ::close(source);
    if (blank < 0 && source >= 0) blank = number;
  }
  own_sockets_mutex.unlock();
  errno = saved;
}

/// Before the lock is first taken, or a child could inherit it locked.
void hook_own_sockets_to_fork() noexcept {
  [[maybe_unused]] static const int hooked =
      ::pthread_atfork([] { own_sockets_mutex.lock(); }, [] { own_sockets_mutex.unlock(); }, disown_sockets_in_child);
}

template <class Open>
Fd list_own_socket(Open open) {
  if (!is_keeping_sockets) return Fd{open()};
  hook_own_sockets_to_fork();
  Fd socket;  // Before the lock, which closing it takes too.
  const std::scoped_lock lock{own_sockets_mutex};
  const int number = open();
  if (number < 0) return socket;
  socket = Fd{number};
  const auto index = static_cast<std::size_t>(number);
  if (own_sockets == nullptr) own_sockets = new std::vector<bool>;
  if (index >= own_sockets->size()) own_sockets->resize(2 * index + 1024);
  (*own_sockets)[index] = true;
  return socket;
}

}  // namespace

void keep_sockets_of_this_thread() noexcept { is_keeping_sockets = true; }

Fd open_own_socket(int family, int type) {
  return list_own_socket([=] { return ::socket(family, type | own_socket_flags, 0); });
}

Fd accept_own_socket(int listener) {
  return list_own_socket([=] { return ::accept4(listener, nullptr, nullptr, own_socket_flags); });
}

void close_descriptor(int number) noexcept {
  hook_own_sockets_to_fork();
  const auto index = static_cast<std::size_t>(number);
  std::unique_lock lock{own_sockets_mutex};
  if (own_sockets != nullptr && index < own_sockets->size() && (*own_sockets)[index]) {
    (*own_sockets)[index] = false;
  } else {
    lock.unlock();  // Closing a large memory file takes long.
  }
  ::close(number);
}

}  // namespace weft::detail
