// The receiving side of one matched rendezvous. It picks the protocol, and then either reads the sender's buffer, or
// opens a window on its own and waits for the sender to fill it. A payload that came whole passes through here too if
// it is bound for a GPU, because that copy takes time as well.
#pragma once

#include "actors/message/inbound_message.hpp"
#include "actors/transfer/arguments.hpp"
#include "actors/transfer/transfer.hpp"
#include "transports/api/gpu.hpp"

namespace weft::detail {

class RendezvousReceive final : public Pooled, Transfer::Owner {
 public:
  /// Exactly one of these is called, once nothing can touch the buffer, and never from inside `start`.
  class Owner {
   public:
    /// The owner releases the arrival, naming the protocol, and counts its operation in `row`.
    virtual void on_landed(InboundMessage& arrival, Protocol protocol, MetricsRow& row) = 0;
    /// The arrival is the owner's again. It can still be received unless it has a `failure`.
    virtual void on_not_landed(InboundMessage& arrival, const Error& cause, bool is_buffer_untouched,
                               MetricsRow& row) = 0;
    /// Whether the buffer is a block from the pool, which may still hold what was another peer's.
    [[nodiscard]] virtual bool has_pooled_buffer() const noexcept { return false; }

   protected:
    ~Owner() = default;
  };

  /// Fetches as much of the payload as `buffer` holds. The receive deletes itself.
  static void start(InboundMessage& arrival, HeldBytes buffer, Owner& owner, OperationKind kind);

  void on(const Sent& frame);
  /// The arrival has got a `failure`.
  void on_revoked(bool has_written);
  void stop(Error reason);

 private:
  RendezvousReceive(InboundMessage& arrival, HeldBytes buffer, Owner& owner, OperationKind kind) noexcept;
  void begin();
  void upload();
  void on_uploaded();
  void conclude_soon(Error failure);
  void on_transfer(Transfer& transfer) override;
  void conclude(Error failure);
  void advance();

  Peer& peer_;
  InboundMessage* arrival_;
  Owner& owner_;
  HeldBytes buffer_;
  OperationKind kind_;
  Protocol protocol_ = Protocol::direct;
  Handle window_;
  Segment segment_{};
  Transfer transfer_;
  bool is_concluded_ = false;
  bool may_be_written_ = false;
  Error failure_;
  PinnedBlock stage_;
  GpuJob upload_{Callback::to<&RendezvousReceive::on_uploaded>(this)};
  Timer timer_{Callback::to<&RendezvousReceive::advance>(this)};
  Deferred soon_{Callback::to<&RendezvousReceive::advance>(this)};
};

}  // namespace weft::detail
