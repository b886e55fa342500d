// Setting a link up, and checking what the other end passes over the socket.
#include "transports/local/peer_link.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>

#include "engine/support/newer_linux.hpp"
#include "engine/support/own_sockets.hpp"
#include "engine/support/text.hpp"
#include "transports/local/unix_socket.hpp"

namespace weft::detail::local {
namespace {

constexpr unsigned connecting_side = 0, listening_side = 1;
constexpr std::string_view challenge_name = "weft-challenge-";

[[noreturn]] void give_up(const std::string& reason) { Error{Errc::unreachable, reason}.raise(); }

const Fd& arrived(const Fd& file) {
  if (!file) give_up("a descriptor did not arrive, because the limit on open files (ulimit -n) is reached");
  return file;  // NOLINT(bugprone-return-const-ref-from-parameter): the received message owns it.
}

/// gVisor before June 2026 names the thread that sent a message, and not its process. The sender says which process
/// that is, and the kernel checks it. 0 if it is unknown.
pid_t process_of(pid_t thread, pid_t claimed) noexcept {
  for (const pid_t process : {claimed, thread}) {
    if (::syscall(SYS_tgkill, process, thread, 0) == 0 || errno == EPERM) return process;
  }
  return 0;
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
                link.identify(is_abstract);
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
    if (errno == EMFILE || errno == ENFILE) socket.failure().raise();
    give_up(concat(socket.message(),
                   ". If the peer is in another network namespace, set WEFT_SHM_DIRECTORY on both "
                   "sides to a folder that they share"));
  }
  PeerLink link{std::move(*socket), connecting_side};
  link.identify(is_abstract);
  const Fd file = make_memory_file("weft-rings", sizeof(Header) + parameters.shared_size);
  link.shared_ = Mapping::of_file(file.get(), Mapping::Rights::read_write);
  link.send_greeting(domain, parameters.token, file.get());
  return link;
}

void PeerLink::identify(bool is_abstract) {
  needs_same_user_ = is_abstract;
  peer_ = identify_peer(socket());
  check_user();
}

void PeerLink::check_user() const {
  if (!peer_ || !needs_same_user_ || peer_->uid == ::geteuid()) return;
  give_up(concat("the two sides run as different users (", ::geteuid(), " and ", peer_->uid,
                 "). To share memory all the same, set WEFT_SHM_DIRECTORY on both to a folder that both can write"));
}

void PeerLink::send_greeting(const Domain& domain, const ContextId& token, int shared_file) {
  secret_ = random_value<std::uint64_t>() | 1U;
  challenge_ = make_memory_file(concat(challenge_name, secret_).c_str(), 0);
  const Greeting greeting{token, reinterpret_cast<std::uintptr_t>(&domain.id), ::getpid(), challenge_.get()};
  const std::array descriptors{domain.keys.public_fd(), shared_file};
  if (!send_message(socket(), bytes_of(greeting), std::span{descriptors}.first(shared_file < 0 ? 1 : 2))) {
    throw_system_error("pass descriptors over the Unix socket");
  }
}

void PeerLink::complete(const LinkParameters& parameters) {
  Greeting greeting{};
  Received received = receive_message(socket(), std::as_writable_bytes(std::span{&greeting, 1}));
  if (received.size != sizeof greeting || greeting.token != parameters.token)
    give_up("someone else is on the Unix socket");
  if (!peer_) peer_ = Credentials{process_of(received.sender.pid, greeting.process), received.sender.uid};
  pid_ = peer_->pid;
  check_user();
  probe_address_ = greeting.probe_address;
  their_keys_ = std::make_unique<PeerKeys>(arrived(received.descriptors[0]));
  if (!shared_) shared_ = Mapping::of_file(arrived(received.descriptors[1]).get(), Mapping::Rights::read_write);
  if (shared_.size() < sizeof(Header) + parameters.shared_size) give_up("the peer's shared memory is too small");
  if (pid_ > 0 && pid_ != ::getpid()) process_ = Fd{static_cast<int>(::syscall(SYS_pidfd_open, pid_, 0))};
  answer_challenge(greeting);
}

void PeerLink::answer_challenge(const Greeting& greeting) {
  // The process is the one that the kernel names. A peer that could name any would have this one read another's secret.
  const std::string path = concat("/proc/", pid_, "/fd/", greeting.challenge);
  const std::string prefix = concat("/memfd:", challenge_name);
  std::array<char, 80> target{};
  std::uint64_t secret = 0;
  if (::readlink(path.c_str(), target.data(), target.size() - 1) > 0 &&
      std::string_view{target.data()}.starts_with(prefix))
    std::from_chars(&target[prefix.size()], target.end(), secret);
  header().proofs[side_] = secret;
  is_trusted_by_peer_ = secret != 0;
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
