// Setting a link up, and checking what the other end passes over the socket.
#include "transports/local/peer_link.hpp"

#include <linux/magic.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>

#include "engine/support/own_sockets.hpp"
#include "engine/support/text.hpp"
#include "transports/local/unix_socket.hpp"

namespace weft::detail::local {
namespace {

constexpr unsigned connecting_side = 0, listening_side = 1;

[[noreturn]] void give_up(const std::string& reason) { Error{Errc::unreachable, reason}.raise(); }

Mapping map_at_least(const Fd& file, std::size_t size, Mapping::Rights rights) {
  if (!file) give_up("a descriptor did not arrive: this process is at its limit on open files (ulimit -n)");
  Mapping mapping = Mapping::of_file(file.get(), rights);
  if (mapping.size() < size) give_up("the peer's shared memory is too small");
  return mapping;
}

/// Ringing a pipe could raise SIGPIPE, and a file could take for ever. An eventfd is an anonymous inode.
bool may_be_rung(const Fd& bell) {
  struct statfs system{};
  struct stat status{};
  return (::fstatfs(bell.get(), &system) == 0 && system.f_type == ANON_INODE_FS_MAGIC) ||
         (::fstat(bell.get(), &status) == 0 && (status.st_mode & S_IFMT) == 0);
}

}  // namespace

UnixListener::UnixListener(LinkParameters parameters)
    : parameters_(std::move(parameters)), abstract_(listen_unix("@" + parameters_.socket_name)) {
  if (parameters_.directory.empty()) return;
  const std::string path = parameters_.directory + "/" + parameters_.socket_name;
  in_directory_ = listen_unix(path);
  path_ = path;
  ::chmod(path_.c_str(), 0666);  // The folder's permissions decide who may come in.
}

UnixListener::~UnixListener() {
  if (!path_.empty()) ::unlink(path_.c_str());
}

PeerLink UnixListener::accept(const Domain& domain) {
  // Another process may have connected before the peer. It is sent nothing, and the search for the peer goes on.
  Error failure;
  for (int tries = 0; tries < 2 * (listen_backlog + 1); ++tries) {
    Fd socket = in_directory_ ? accept_own_socket(in_directory_.get()) : Fd{};
    const bool is_abstract = !socket;
    if (is_abstract) socket = accept_own_socket(abstract_.get());
    if (!socket && failure) break;
    if (!socket) throw_system_error("accept on the Unix socket");
    PeerLink link{std::move(socket), listening_side};
    failure = attempt([&] {
                if (is_abstract) link.require_same_user();
                link.complete(parameters_);
                link.send_greeting(domain, parameters_.token, -1);
              }).failure();
    if (!failure) return link;
  }
  failure.raise();
}

PeerLink PeerLink::connect(const LinkParameters& parameters, const Domain& domain) {
  const std::string& name = parameters.socket_name;
  const std::string& directory = parameters.directory;
  Result<Fd> socket = attempt([&] { return connect_unix(directory.empty() ? "@" + name : directory + "/" + name); });
  const bool is_abstract = directory.empty() || !socket;
  if (!socket && !directory.empty()) socket = attempt([&] { return connect_unix("@" + name); });
  if (!socket) {
    give_up(concat(socket.message(),
                   ". If the peer is in another network namespace, set WEFT_SHM_DIRECTORY on both "
                   "sides to a folder that they share"));
  }
  PeerLink link{std::move(*socket), connecting_side};
  if (is_abstract) link.require_same_user();
  const Fd file = make_memory_file("weft-rings", parameters.shared_size);
  link.shared_ = Mapping::of_file(file.get(), Mapping::Rights::read_write);
  link.send_greeting(domain, parameters.token, file.get());
  return link;
}

void PeerLink::require_same_user() const {
  const uid_t uid = peer_credentials(socket()).uid;
  if (uid == ::geteuid()) return;
  give_up(concat("the two sides run as different users (", ::geteuid(), " and ", uid,
                 "). To share memory all the same, set WEFT_SHM_DIRECTORY on both to a folder that both can write"));
}

void PeerLink::send_greeting(const Domain& domain, const ContextId& token, int shared_file) const {
  const Greeting greeting{token, reinterpret_cast<std::uintptr_t>(&domain.id)};
  const std::array descriptors{domain.keys.public_fd(), domain.keys.counter_bell(), shared_file};
  if (!send_message(socket(), bytes_of(greeting), std::span{descriptors}.first(shared_file < 0 ? 2 : 3))) {
    throw_system_error("pass descriptors over the Unix socket");
  }
}

void PeerLink::complete(const LinkParameters& parameters) {
  Greeting greeting{};
  Received received = receive_message(socket(), std::as_writable_bytes(std::span{&greeting, 1}));
  if (received.size != sizeof greeting || greeting.token != parameters.token)
    give_up("someone else is on the Unix socket");
  probe_address_ = greeting.probe_address;
  their_keys_ = map_at_least(received.descriptors[0], sizeof(PublicTable), Mapping::Rights::read);
  their_counter_bell_ = std::move(received.descriptors[1]);
  if (!their_counter_bell_) give_up("a descriptor did not arrive: this process is at its limit on open files");
  if (!may_be_rung(their_counter_bell_)) give_up("the peer's counter bell is not an eventfd");
  if (!shared_) shared_ = map_at_least(received.descriptors[2], parameters.shared_size, Mapping::Rights::read_write);
  pid_ = peer_credentials(socket()).pid;
  if (pid_ > 0 && pid_ != ::getpid()) process_ = Fd{static_cast<int>(::syscall(SYS_pidfd_open, pid_, 0))};
}

std::string PeerLink::probe_pull(const ContextId& peer) const {
  if (pid_ <= 0) return "the peer is in another PID namespace";
  ContextId seen{};
  const iovec local{&seen, sizeof seen};
  const iovec remote{reinterpret_cast<void*>(probe_address_), sizeof seen};  // NOLINT(performance-no-int-to-ptr)
  if (::process_vm_readv(pid_, &local, 1, &remote, 1, 0) < 0) return system_message(errno);
  return seen == peer ? "" : "the peer's process id names another process here";
}

bool PeerLink::has_ended() const noexcept {
  std::array<pollfd, 2> ends{pollfd{socket(), POLLRDHUP, 0}, pollfd{process(), POLLIN, 0}};
  return ::poll(ends.data(), ends.size(), 0) > 0;
}

bool PeerLink::is_this_process() const noexcept { return pid_ == ::getpid(); }

}  // namespace weft::detail::local
