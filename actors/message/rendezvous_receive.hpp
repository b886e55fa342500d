// A matched rendezvous, at its receiver: starting -> reading | awaiting_data | uploading -> releasing -> draining.
//
// The receiver picks the protocol. It either reads the sender's buffer, or opens a window on its own and waits for the
// sender to fill it. A payload that came whole passes through here too if it is bound for a GPU, because that copy
// also takes time.
#pragma once

#include "actors/message/inbound_message.hpp"
#include "actors/peer/copy_wait.hpp"
#include "actors/transfer/arguments.hpp"
#include "actors/transfer/transfer_router.hpp"

namespace weft::detail {

class RendezvousReceive final : public Pooled, Transfer::Owner {
 public:
  /// Exactly one `on_` function is called, once nothing can touch the buffer, and never from inside `start`.
  class Owner {
   public:
    /// The owner must release the message, naming the protocol and the row's route, and count its operation in `row`.
    virtual void on_landed(InboundMessage& message, Protocol protocol, MetricsRow& row) = 0;
    /// The message is the owner's again. It can still be received unless it has a `failure`.
    virtual void on_not_landed(InboundMessage& message, const Error& cause, bool is_buffer_untouched,
                               MetricsRow& row) = 0;
    /// The sender's worker does not answer. The owner may `stop`.
    virtual void on_sender_silent() {}
    /// Whether the buffer is a block from the pool, which may still hold another peer's data.
    [[nodiscard]] virtual bool has_pooled_buffer() const noexcept { return false; }

   protected:
    ~Owner() = default;
  };

  /// Fetches as much of the payload as `buffer` holds. The receive deletes itself.
  static void start(InboundMessage& message, HeldBytes buffer, Owner& owner, OperationKind kind);

  void on(const Sent& frame);
  /// The sender has withdrawn the message or is gone, which the message's `failure` says.
  void on_revoked(bool has_written);
  void on_sender_silent();
  void stop(Error reason);

 private:
  enum class State : std::uint8_t {
    starting,
    reading,        ///< A transfer reads the sender's window.
    awaiting_data,  ///< `ClearToSend` is out, and the sender fills this side's window.
    uploading,      ///< The payload is being copied to a GPU.
    releasing,      ///< The outcome is known, but a lane, a GPU or the sender may still touch the buffer.
    draining,       ///< The owner has been told, but chunks are still out.
  };

  RendezvousReceive(InboundMessage& message, HeldBytes buffer, Owner& owner, OperationKind kind) noexcept;
  void begin();
  bool try_announce_read();
  void upload();
  void on_uploaded();
  void on_transfer(Transfer& transfer) override;
  void conclude(Error failure);
  void conclude_soon(Error failure);
  void advance();
  void tell_owner();

  InboundMessage& message_;  // It may be gone in `draining`.
  PeerServices& peer_;
  PeerServices::Hold hold_{peer_};
  Owner& owner_;
  HeldBytes buffer_;
  State state_ = State::starting;
  OperationKind kind_;
  Protocol protocol_ = Protocol::direct;
  bool may_be_written_ = false;
  RouteId senders_route_ = 0;
  Handle window_;
  Segment segment_{};
  Transfer transfer_;
  std::uint64_t left_at_last_look_ = UINT64_MAX;
  Error failure_;
  PinnedBlock stage_;
  GpuJob upload_{Callback::to<&RendezvousReceive::on_uploaded>(this)};
  CopyWait copy_wait_;
  Timer quiet_timer_{Callback::to<&RendezvousReceive::advance>(this)};
  Deferred soon_{Callback::to<&RendezvousReceive::advance>(this)};
};

}  // namespace weft::detail
