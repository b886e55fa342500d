// Everything that joins this process to a peer on the same host, and the steps that set it up.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "engine/memory/region_state.hpp"
#include "transports/shm/layout.hpp"

namespace weft::detail::shm {

/// Shared by a lane and by its context's key table, which may need to watch the peer for longer than the lane lives.
class PeerLink final : public DirectPeer, Immovable {
 public:
  /// What an end sends with its descriptors.
  struct Greeting {
    ContextId token;              ///< From the handshake: abstract sockets have no permissions of their own.
    std::uint64_t probe_address;  ///< Where its context's id lies, for a trial `process_vm_readv`.
  };

  /// The listening end's sockets, which exist for the length of one handshake.
  class Door : Immovable {
   public:
    Door(const std::string& name, const std::string& directory);
    ~Door();
    /// Takes the connection that the peer has made, and answers it. Throws, with the reason.
    std::shared_ptr<PeerLink> admit(const Domain& domain, const ContextId& token);

   private:
    Fd abstract_;
    Fd in_directory_;
    std::string path_;
  };

  /// The connecting end: knocks at the door, and then, once the peer has answered, `complete`s. Both throw.
  static std::shared_ptr<PeerLink> knock(const std::string& name, const std::string& directory, const Domain& domain,
                                         const ContextId& token);
  void complete(const ContextId& token) { receive_greeting(token); }
  /// Tries to read the peer's memory. Returns why that fails, or nothing.
  [[nodiscard]] std::string probe_pull(const ContextId& peer) const;

  [[nodiscard]] Side& mine() const noexcept { return layout().sides[side_]; }
  [[nodiscard]] Side& theirs() const noexcept { return layout().sides[1 - side_]; }
  [[nodiscard]] unsigned side() const noexcept { return side_; }
  [[nodiscard]] Slot& baton() const noexcept { return layout().sides[0].baton; }
  [[nodiscard]] Ring& outgoing() const noexcept { return layout().rings[side_]; }
  [[nodiscard]] Ring& incoming() const noexcept { return layout().rings[1 - side_]; }
  [[nodiscard]] const PublicTable& their_keys() const noexcept {
    return *reinterpret_cast<const PublicTable*>(their_keys_.data());
  }
  /// Whether both ends are in one process.
  [[nodiscard]] bool is_this_process() const noexcept;
  [[nodiscard]] int socket() const noexcept { return socket_.get(); }
  [[nodiscard]] int their_counter_bell() const noexcept { return their_counter_bell_.get(); }
  [[nodiscard]] int pid() const noexcept { return pid_; }
  /// Readable once the peer's process is gone; -1 where the kernel has no such descriptor.
  [[nodiscard]] int process() const noexcept { return process_.get(); }

  /// True once the peer has died, or has closed its end and so makes no more copies. A system call.
  [[nodiscard]] bool has_ended() const noexcept;
  [[nodiscard]] bool is_using(std::uint64_t entry) const noexcept override;

  PeerLink(Fd socket, unsigned side) noexcept : socket_(std::move(socket)), side_(side) {}

 private:
  [[nodiscard]] Layout& layout() const noexcept { return *reinterpret_cast<Layout*>(layout_.data()); }
  void send_greeting(const Domain& domain, const ContextId& token, int layout_file) const;
  void receive_greeting(const ContextId& token);
  void require_same_user() const;

  Fd socket_;
  unsigned side_;
  int pid_ = 0;
  Fd process_;
  Mapping layout_;
  Mapping their_keys_;
  Fd their_counter_bell_;
  std::uint64_t probe_address_ = 0;
};

}  // namespace weft::detail::shm
