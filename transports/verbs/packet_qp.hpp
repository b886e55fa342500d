// The queue pair that carries packets on one rail, as sends. Each send uses up a credit, which stands for a receive
// that the peer has posted. Credits return in the immediate data of the peer's sends.
#pragma once

#include <arpa/inet.h>

#include "transports/verbs/rail_qp.hpp"

namespace weft::detail::verbs {

class PacketQp final : public RailQp, public failover::PacketLink {
 public:
  PacketQp(const QueuePair::Setup& setup, const Callbacks& callbacks)
      : RailQp(setup, callbacks, true),
        window_(pair().address().credits),
        spare_(setup.resources.buffers.take(*setup.card)) {}
  ~PacketQp() override {
    pair().stop();
    pair().queue().buffers().give_back(spare_);
  }

  std::size_t transmit(List<failover::Packet>& unsent, List<failover::Packet>& in_flight) override {
    const auto first_of = [](List<failover::Packet>& packets) -> Buffer& {
      return static_cast<Buffer&>(packets.front());
    };
    while (!in_flight.empty() && pair().has_done(first_of(in_flight).sequence))
      pair().queue().buffers().give_back(first_of(in_flight));
    std::size_t count = 0;
    for (; !unsent.empty() && try_add(first_of(unsent)); ++count) in_flight.push_back(*pop_front(unsent));
    pair().post_chain(false);
    return count;
  }

  void probe() override { pair().probe(); }

 private:
  /// Adds a send for `packet` to the chain, unless there is no credit or no room.
  bool try_add(Buffer& packet) {
    QueuePair& mine = pair();
    const std::uint64_t credits = mine.peer().credits + returned_ - spent_;
    if (credits == 0 || mine.room() <= 1) return false;  // The last place is for credits, or a probe.
    Card& card = mine.queue().card();
    const bool is_inline = packet.used <= mine.max_inline();
    const bool is_copied = !is_inline && !attempt([&] { return packet.piece(card, 0, packet.used); });
    if (is_copied && is_spare_out_) return false;
    add_send(credits == 1 ? starved_bit : 0);
    if (is_copied) {
      put_bytes(spare_.data, {packet.data, packet.used});
      spare_.sequence = mine.sequence();
      is_spare_out_ = true;
      mine.last().send_flags |= IBV_SEND_SIGNALED;
    }
    is_inline ? mine.add_inline(packet.data, packet.used)
              : mine.add_piece((is_copied ? spare_ : packet).piece(card, 0, packet.used));
    packet.sequence = mine.sequence();
    ++spent_;
    return true;
  }

  void add_send(std::uint32_t flags) {
    pair().add(IBV_WR_SEND_WITH_IMM).imm_data = htonl(std::exchange(owed_, 0) | flags);
  }

  void on_packet(Bytes packet) override { sink_.on_packet(packet); }

  void on_credits(std::uint32_t immediate, bool was_packet) override {
    returned_ += immediate & credit_bits;
    owed_ += was_packet ? 1 : 0;
    // Such a peer would use up receives that were posted for other peers.
    if (owed_ > window_) return sink_.on_violation("sent more packets than it has credits for");
    if ((immediate & starved_bit) != 0) widen();
    // Only this worker can widen the window, and it may be busy elsewhere when the peer's first burst comes.
    if (!std::exchange(is_in_use_, true)) {
      while (pair().queue().buffers().has_plenty() && widen()) {
      }
    }
    if (is_return_due()) loop_.defer(return_credits_);
    if ((immediate & credit_bits) != 0) sink_.on_send_progress();
  }

  bool widen() {
    if (window_ >= QueuePair::most_credits || !pair().add_receives(window_)) return false;
    owed_ += std::exchange(window_, 2 * window_);
    return true;
  }

  void on_completed() override {
    note_completion();
    is_spare_out_ &= !pair().has_done(spare_.sequence);
    if (is_return_due()) loop_.defer(return_credits_);
    sink_.on_send_progress();
  }

  /// Credits that no packet carries are returned half a window at a time, which bounds how many such sends are on their
  /// way.
  [[nodiscard]] bool is_return_due() const noexcept { return 2 * owed_ >= window_; }
  void return_credits() {
    if (!is_return_due() || !pair().is_connected() || pair().room() == 0) return;
    add_send(0);
    pair().post_chain(false);
  }

  unsigned window_;  // The credits that the peer has in all.
  /// At the locked-memory limit, packets that the card cannot reach go through here, one at a time.
  Buffer& spare_;
  bool is_spare_out_ = false;
  bool is_in_use_ = false;
  unsigned owed_ = 0;           // Credits to return to the peer.
  std::uint64_t returned_ = 0;  // Credits that the peer has returned, in all.
  std::uint64_t spent_ = 0;
  Deferred return_credits_{Callback::to<&PacketQp::return_credits>(this)};
};

}  // namespace weft::detail::verbs
