// The sending side of one announced message: announced -> (sending -> announced)* -> releasing -> draining.
//
// It returns to `announced` after sending, because only the receiver's receipt ends a message. A receive that is
// cancelled in mid-transfer leaves the message for the next one, which asks again.
#pragma once

#include "actors/message/send_queue.hpp"
#include "actors/peer/copy_wait.hpp"
#include "actors/transfer/arguments.hpp"

namespace weft::detail {

class RendezvousSend final : public Pooled, Transfer::Owner {
 public:
  class Owner {
   public:
    /// The payload is free. `failure` is empty if the message was received.
    virtual void on_outcome(const Error& failure) = 0;

   protected:
    ~Owner() = default;
  };

  /// Sends the announcement, with the payload if `carries_payload`. Null if it has to wait for credit or room.
  /// The send deletes itself.
  static RendezvousSend* announce(SendQueue& queue, Owner& owner, Space space, std::uint64_t tag, Bytes header,
                                  HeldBytes& payload, Priority priority, bool carries_payload);
  ~RendezvousSend();

  ProtocolViolation on(const ClearToSend& frame);
  void on(const Reading& /*frame*/) noexcept { may_have_all_ = true; }
  void on(const Receipt& frame);
  /// Fails with `reason`, unless the receiver turns out to have the message already, or may have it and is silent.
  void withdraw(Error reason);
  void on_end(const Error& cause);
  /// The row that counts the message, or null while no protocol has been chosen.
  [[nodiscard]] MetricsRow* metrics_row() const noexcept {
    return received_in_ != nullptr || !has_sent_ ? received_in_ : &transfer_.metrics_row();
  }

 private:
  enum class State : std::uint8_t {
    announced,
    sending,      ///< A transfer fills the window of the latest `ClearToSend`.
    restarting,   ///< Another `ClearToSend` has come, and waits for the aborted transfer's chunks.
    withdrawing,  ///< `Withdraw` is out, and the receipt will say whether it came in time.
    releasing,    ///< The outcome is known, but a lane or a GPU may still read the payload.
    draining,     ///< The owner has been told, but chunks are still out.
  };

  RendezvousSend(SendQueue& queue, Owner& owner, const HeldBytes& payload)
      : queue_(queue), peer_(queue.peer()), owner_(owner), payload_(payload), id_(queue.add_rendezvous(*this)) {}

  void on_transfer(Transfer& transfer) override;
  void send_payload();
  void on_no_receipt();
  void conclude(Error failure);
  void close_window() noexcept;
  void advance();

  SendQueue& queue_;
  PeerServices& peer_;
  Owner& owner_;
  HeldBytes payload_;
  const RegionState* shared_ = nullptr;
  std::uint64_t id_;
  Handle window_;  // Lets the receiver read the payload.

  State state_ = State::announced;
  OperationKind kind_ = OperationKind::send;
  Priority priority_ = Priority::by_size;
  bool carries_payload_ = false;
  bool may_have_all_ = false;  // The receiver may have the whole payload, and need nothing more from here.
  bool has_sent_ = false;      // `transfer_` has been started at least once.
  ClearToSend request_;
  Segment segment_{};
  Transfer transfer_;
  MetricsRow* received_in_ = nullptr;
  Error failure_;  // In `withdrawing`, the reason for that.
  std::optional<PeerServices::Hold> hold_;
  Timer receipt_timer_{Callback::to<&RendezvousSend::on_no_receipt>(this)};
  CopyWait copy_wait_;
  Timer quiet_timer_{Callback::to<&RendezvousSend::advance>(this)};
};

}  // namespace weft::detail
