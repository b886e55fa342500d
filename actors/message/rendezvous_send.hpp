// The sending side of one announced message: announced -> (sending -> announced)* -> receipt.
//
// It goes back to `announced` after sending, because only the receiver's receipt ends a message: a receive that is
// cancelled in mid-transfer leaves the message for the next one, which asks again.
#pragma once

#include "actors/transfer/arguments.hpp"
#include "actors/transfer/transfer.hpp"
#include "engine/runtime/event_loop.hpp"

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

  /// Sends the announcement, with the payload if `is_eager`. Null if it has to wait. The send deletes itself.
  static RendezvousSend* announce(Peer& peer, Owner& owner, const Eager& envelope, Bytes header, HeldBytes& payload,
                                  bool is_eager);

  ProtocolViolation on(const ClearToSend& frame);
  void on(const Receipt& frame);
  /// Fails with `reason`, unless the receiver turns out to have the message already.
  void withdraw(Error reason);
  void on_end(const Error& cause);
  /// Where it counts, or null while no protocol has been chosen.
  [[nodiscard]] MetricsRow* metrics_row() const noexcept {
    return received_in_ != nullptr || !has_sent_ ? received_in_ : &transfer_.metrics_row();
  }

 private:
  RendezvousSend(Peer& peer, Owner& owner, const HeldBytes& payload) noexcept
      : peer_(peer), owner_(&owner), payload_(payload) {}

  void on_transfer(Transfer& transfer) override;
  void send_payload();
  void on_no_answer();
  void conclude(Error failure);
  void close_window() noexcept;
  void advance();

  Peer& peer_;
  Owner* owner_;
  HeldBytes payload_;
  const RegionState* shared_ = nullptr;
  std::uint64_t id_ = 0;
  Handle window_;

  Segment segment_{};
  Transfer transfer_;
  ClearToSend request_;
  bool is_carried_ = false;  // The payload went with the announcement.
  bool has_request_ = false;
  bool has_sent_ = false;
  std::uint64_t landing_window_ = 0;
  OperationKind kind_ = OperationKind::send;
  MetricsRow* received_in_ = nullptr;

  Error withdrawal_;
  bool is_concluded_ = false;
  bool holds_peer_ = false;
  Error failure_;
  Timer patience_{Callback::to<&RendezvousSend::on_no_answer>(this)};
  Timer quiet_{Callback::to<&RendezvousSend::advance>(this)};
};

}  // namespace weft::detail
