// The queue pair that carries packets on one rail, as sends. Each send uses up a credit, which stands for a receive
// that the peer has posted. Credits return in the immediate data of the peer's sends.
//
// The card's acknowledgement says only that the other card has a packet, which may yet fail. So a packet is kept until
// the peer's worker says that it has taken it, in the same immediate data.
#pragma once

#include <arpa/inet.h>

#include "transports/verbs/queue_pair.hpp"

namespace weft::detail::verbs {

class PacketQp final : public QueuePair, public failover::PacketLink {
 public:
  explicit PacketQp(const Setup& setup) : QueuePair(setup), window_(address().credits) {
    if (queue().buffers().is_small()) spare_ = &queue().buffers().take(*setup.card);
  }
  ~PacketQp() override {
    if (spare_ != nullptr) queue().buffers().give_back(*spare_);
  }

  std::size_t transmit(List<failover::Packet>& unsent, List<failover::Packet>& in_flight) override {
    const auto first_of = [](List<failover::Packet>& packets) -> Buffer& {
      return static_cast<Buffer&>(packets.front());
    };
    while (!in_flight.empty() && is_over(first_of(in_flight))) queue().buffers().give_back(first_of(in_flight));
    std::size_t count = 0;
    bool is_read_later = false;
    for (; !unsent.empty() && try_add(first_of(unsent)); ++count) {
      is_read_later |= !is_inline(first_of(unsent));
      in_flight.push_back(*pop_front(unsent));
    }
    post_chain(is_read_later);
    auto at = in_flight.end();
    std::advance(at, -static_cast<std::ptrdiff_t>(count));
    while (at != in_flight.end()) {
      if (auto& packet = static_cast<Buffer&>(*at++); is_inline(packet)) queue().buffers().shrink(packet, in_flight);
    }
    return count;
  }

  void probe() override { QueuePair::probe(); }
  void return_credits_if_due() {
    if (is_return_due()) loop_.defer(return_credits_);
  }

  /// For the end of a connection, when no packet will be sent again and the peer's worker is not waited for.
  void trust_the_card() noexcept { trusts_card_ = true; }

 private:
  /// A packet that fills a buffer at its sender is reported as taken after this time, unless a send goes there anyway.
  static constexpr std::chrono::milliseconds receipt_delay{100};

  [[nodiscard]] bool is_inline(const Buffer& packet) const noexcept { return packet.used <= max_inline_; }
  [[nodiscard]] bool is_over(const Buffer& packet) const noexcept {
    const bool is_taken = static_cast<std::int32_t>(taken_by_peer_ - packet.ordinal) >= 0;
    // Until its own completion the card may read a buffer again, and would send whatever it holds by then.
    return has_done(packet.sequence) ? is_taken || trusts_card_ : is_taken && is_inline(packet);
  }

  /// Adds a send for `packet` to the chain, unless there is no credit or no room.
  bool try_add(Buffer& packet) {
    const std::uint64_t credits = peer_.credits + returned_ - spent_;
    if (credits == 0 || room() <= 1) return false;  // The last place is for credits, or a probe.
    Card& card = queue().card();
    const bool is_copied = !is_inline(packet) && !attempt([&] { return packet.piece(card, 0, packet.used); });
    if (is_copied && (is_spare_out_ || !find_spare())) return false;
    add_send((credits == 1 ? starved_bit : 0) | (is_inline(packet) ? 0 : receipt_bit));
    if (is_copied) {
      put_bytes(spare_->data, {packet.data, packet.used});
      spare_->sequence = sequence();
      is_spare_out_ = true;
    }
    is_inline(packet) ? add_inline(packet.data, packet.used)
                      : add_piece((is_copied ? *spare_ : packet).piece(card, 0, packet.used));
    packet.sequence = sequence();
    packet.ordinal = static_cast<std::uint32_t>(++spent_);
    return true;
  }

  bool find_spare() {
    if (spare_ != nullptr) return true;
    const Result<void> taken = attempt([&] { spare_ = &queue().buffers().take(queue().card()); });
    if (!taken && chained_ == 0) fail({taken.message()});
    return spare_ != nullptr;
  }

  void add_send(std::uint32_t flags) {
    const unsigned credits = client_->is_holding_back ? 0 : std::exchange(owed_, 0);
    add(IBV_WR_SEND_WITH_IMM).imm_data = htonl(credits | (std::exchange(taken_, 0) << taken_shift) | flags);
  }

  void on_credits(std::uint32_t immediate, bool was_packet) override {
    returned_ += immediate & credit_bits;
    const std::uint32_t taken = (immediate & taken_bits) >> taken_shift;
    taken_by_peer_ += taken;
    owed_ += was_packet ? 1 : 0;
    taken_ += was_packet ? 1 : 0;
    if ((immediate & receipt_bit) != 0 && !receipt_timer_.is_set()) loop_.set(receipt_timer_, receipt_delay);
    // Such a peer would use up receives that were posted for other peers.
    if (owed_ > window_) return client_->on_violation("sent more packets than it has credits for");
    if ((immediate & starved_bit) != 0) widen();
    // Only this worker can widen the window, and it may be busy elsewhere when the peer's first burst comes.
    if (!std::exchange(is_in_use_, true)) {
      while (queue().buffers().has_plenty() && widen()) {
      }
    }
    return_credits_if_due();
    if ((immediate & credit_bits) != 0 || taken != 0) client_->sink->on_room();
  }

  bool widen() {
    if (window_ >= most_credits || !add_receives(window_)) return false;
    owed_ += std::exchange(window_, 2 * window_);
    return true;
  }

  void on_completed() override {
    is_spare_out_ = is_spare_out_ && !has_done(spare_->sequence);
    return_credits_if_due();
    client_->sink->on_room();
  }

  /// Credits that no packet carries are returned half a window at a time, which bounds how many such sends are on their
  /// way.
  [[nodiscard]] bool is_return_due() const noexcept { return 2 * owed_ >= window_ && !client_->is_holding_back; }
  void return_credits() {
    if (state_ != State::connected || !is_return_due() || room() == 0) return;
    add_send(0);
    post_chain(false);
  }

  void send_receipt() {
    if (state_ != State::connected || client_ == nullptr || taken_ == 0) return;
    if (room() == 0) return loop_.set(receipt_timer_, receipt_delay);
    add_send(0);
    post_chain(false);
  }

  unsigned window_;  // The credits that the peer has in all.
  /// At the locked-memory limit, packets that the card cannot reach go through here, one at a time. A worker with
  /// many buffers sets none aside for that.
  Buffer* spare_ = nullptr;
  bool is_spare_out_ = false;
  bool is_in_use_ = false;
  unsigned owed_ = 0;           // Credits to return to the peer.
  std::uint64_t returned_ = 0;  // Credits that the peer has returned, in all.
  std::uint64_t spent_ = 0;
  unsigned taken_ = 0;  // Packets that the peer has yet to hear were taken.
  std::uint32_t taken_by_peer_ = 0;
  bool trusts_card_ = false;
  Timer receipt_timer_{Callback::to<&PacketQp::send_receipt>(this), Timer::Kind::quiet};
  Deferred return_credits_{Callback::to<&PacketQp::return_credits>(this)};
};

}  // namespace weft::detail::verbs
