// What joins this process to a peer on the same host: a Unix socket, a shared memory file and the peer's key table.
//
// No step of the set-up waits. The handshake over TCP tells each end when the other has done its part:
//
//   connecting end                           listening end
//                                            makes a `UnixListener`
//   `PeerLink::connect`                ->
//                                      <-    `UnixListener::accept`
//   `PeerLink::complete`
//
// An end trusts a peer that could take its memory files anyway, by opening /proc/PID/fd. The peer shows that by reading
// a secret there: the name of a memory file that is never passed.
#pragma once

#include <string>

#include "engine/memory/region_state.hpp"
#include "transports/local/peer_keys.hpp"
#include "transports/local/unix_socket.hpp"

namespace weft::detail::local {

/// What both ends must know before they can make a link.
struct LinkParameters {
  std::string socket_name;
  std::string directory;  ///< WEFT_SHM_DIRECTORY. The socket has an abstract name too.
  ContextId token{};      ///< Each end shows it to the other, because abstract sockets have no permissions.
  std::size_t shared_size = 0;
};

class PeerLink {
 public:
  /// The message that each end sends with its descriptors.
  struct Greeting {
    ContextId token;
    std::uint64_t probe_address;  ///< Where the sender's context id lies, for a trial `process_vm_readv`.
    std::int32_t process = 0;
    std::int32_t challenge = -1;  ///< The sender's descriptor whose name is the secret.
  };
  /// What the shared file starts with.
  struct alignas(2 * cache_line) Header {
    std::array<std::atomic<std::uint64_t>, 2> proofs;  ///< For each side, the other's secret if it could read it.
  };

  /// Connects to the peer's listener, and makes the shared file. Throws, with the reason.
  static PeerLink connect(const LinkParameters& parameters, const Domain& domain);
  /// Takes the peer's greeting, once the peer has sent it. Throws, with the reason.
  void complete(const LinkParameters& parameters);

  /// Tries `process_vm_readv` on the peer. Returns why that fails, or nothing.
  [[nodiscard]] std::string probe_pull(const ContextId& peer) const;

  /// The descriptor whose name is the secret. It has to stay open until the peer has completed the link.
  [[nodiscard]] Fd take_challenge() noexcept { return std::move(challenge_); }
  // These three are settled once both ends have completed the link.
  [[nodiscard]] bool trusts_peer() const noexcept { return header().proofs[1 - side_] == secret_; }
  [[nodiscard]] bool is_trusted_by_peer() const noexcept { return is_trusted_by_peer_; }
  /// A memory file cannot be given in part, read-only, or for a time. So unless the peer is trusted, it gets one only
  /// for a region's own key with all rights.
  [[nodiscard]] bool may_give_file(const Exposure& exposure) const noexcept {
    return trusts_peer() || opens_whole_file(exposure);
  }
  /// Of an `Exposure` or a `KeyView`.
  static bool opens_whole_file(const auto& entry) noexcept {
    return entry.access == Access::read_write && !entry.is_guarded;
  }

  /// The shared file, which starts zeroed. The peer can write to all of it at any time.
  template <class Layout>
  [[nodiscard]] Layout& shared() const noexcept {
    return *reinterpret_cast<Layout*>(shared_.data() + sizeof(Header));
  }
  /// 0 at the connecting end, and 1 at the listening end.
  [[nodiscard]] unsigned side() const noexcept { return side_; }
  [[nodiscard]] const PeerKeys& their_keys() const noexcept { return *their_keys_; }
  [[nodiscard]] int socket() const noexcept { return socket_.get(); }
  [[nodiscard]] int pid() const noexcept { return pid_; }
  /// Readable once the peer's process is gone; -1 where the kernel has no such descriptor.
  [[nodiscard]] int process() const noexcept { return process_.get(); }
  /// Whether both ends are in one process.
  [[nodiscard]] bool is_this_process() const noexcept;
  /// True once the peer has died, or has closed its end and so makes no more copies. It makes a system call.
  [[nodiscard]] bool has_ended() const noexcept;

 private:
  friend class UnixListener;
  PeerLink(Fd socket, unsigned side) noexcept : socket_(std::move(socket)), side_(side) {}
  void send_greeting(const Domain& domain, const ContextId& token, int shared_file);
  void answer_challenge(const Greeting& greeting);
  [[nodiscard]] Header& header() const noexcept { return *reinterpret_cast<Header*>(shared_.data()); }
  /// An abstract socket has no permissions, so it serves only one user.
  void identify(bool is_abstract);
  void check_user() const;

  Fd socket_;
  unsigned side_;
  std::optional<Credentials> peer_;  // Where the socket does not say, the greeting does.
  bool needs_same_user_ = true;
  int pid_ = 0;
  Fd process_;
  Mapping shared_;
  std::unique_ptr<PeerKeys> their_keys_;
  Fd challenge_;
  std::uint64_t secret_ = 0;
  bool is_trusted_by_peer_ = false;
  std::uint64_t probe_address_ = 0;
};

/// The listening end's sockets, which exist only while a link is being set up.
class UnixListener : Immovable {
 public:
  /// Throws, with the reason.
  explicit UnixListener(LinkParameters parameters);
  ~UnixListener();
  /// Takes the connection that the peer has already made, and answers it. Throws, with the reason.
  PeerLink accept(const Domain& domain);

 private:
  LinkParameters parameters_;
  Fd abstract_;
  Fd in_directory_;
  std::string path_;
};

}  // namespace weft::detail::local
