// What joins this process to a peer on the same host: a Unix socket, a shared memory file and the peer's key table.
//
// No step of the set-up waits. The handshake over TCP tells each end when the other has done its part:
//
//   connecting end                           listening end
//                                            makes a `UnixListener`
//   `PeerLink::connect`                ->
//                                      <-    `UnixListener::accept`
//   `PeerLink::complete`
#pragma once

#include <string>

#include "engine/memory/region_state.hpp"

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
  };

  /// Connects to the peer's listener, and makes the shared file. Throws, with the reason.
  static PeerLink connect(const LinkParameters& parameters, const Domain& domain);
  /// Takes the peer's greeting, once the peer has sent it. Throws, with the reason.
  void complete(const LinkParameters& parameters);

  /// Tries `process_vm_readv` on the peer. Returns why that fails, or nothing.
  [[nodiscard]] std::string probe_pull(const ContextId& peer) const;

  /// The shared file, which starts zeroed. The peer can write to all of it at any time.
  template <class Layout>
  [[nodiscard]] Layout& shared() const noexcept {
    return *reinterpret_cast<Layout*>(shared_.data());
  }
  /// 0 at the connecting end, and 1 at the listening end.
  [[nodiscard]] unsigned side() const noexcept { return side_; }
  [[nodiscard]] const PublicTable& their_keys() const noexcept {
    return *reinterpret_cast<const PublicTable*>(their_keys_.data());
  }
  [[nodiscard]] int their_counter_bell() const noexcept { return their_counter_bell_.get(); }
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
  void send_greeting(const Domain& domain, const ContextId& token, int shared_file) const;
  void require_same_user() const;

  Fd socket_;
  unsigned side_;
  int pid_ = 0;
  Fd process_;
  Mapping shared_;
  Mapping their_keys_;
  Fd their_counter_bell_;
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
