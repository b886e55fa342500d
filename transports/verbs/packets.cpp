// Filling packets, and handing them to their carrier.
#include "transports/verbs/packets.hpp"

namespace weft::detail::verbs {

PacketSender::~PacketSender() {
  buffers_.give_back(unsent_);
  buffers_.give_back(in_flight_);
}

std::byte* PacketSender::append(RecordType type, std::size_t size) {
  const std::size_t whole = sizeof(RecordHead) + round_up(size, 8);
  if (open_ == nullptr || open_->used + whole > max_packet) {
    open_ = &buffers_.take();
    unsent_.push_back(*open_);
    ++waiting_;
    put_bytes(open_->data, bytes_of(made_++));
    open_->used = sizeof made_;
  }
  std::byte* at = open_->data + std::exchange(open_->used, open_->used + whole);
  std::memset(at + whole - 8, 0, 8);  // The padding must not show what the buffer held for another peer.
  return put_bytes(at, bytes_of(RecordHead{type, static_cast<std::uint32_t>(size)}));
}

void PacketSender::say(RecordType type, Bytes body, Bytes more) {
  put_bytes(put_bytes(append(type, body.size() + more.size()), body), more);
  flush_soon();
}

/// Returns the count of packets that includes it.
std::uint64_t PacketSender::take_first() {
  if (pop_front(unsent_) == open_) open_ = nullptr;
  return made_ - --waiting_;
}

void PacketSender::flush() {
  if (line_ == nullptr) return flush_over_tcp();
  QueuePair& pair = line_->pair();
  while (!in_flight_.empty() && pair.has_done(in_flight_.front().sequence)) buffers_.give_back(in_flight_.front());
  while (!unsent_.empty() && line_->try_add(unsent_.front())) {
    Buffer& packet = unsent_.front();
    left_ = std::max(left_, take_first());
    in_flight_.push_back(packet);
  }
  pair.post_chain(false);
}

void PacketSender::flush_over_tcp() {
  while (tcp_ != nullptr && !unsent_.empty()) {
    Buffer& packet = unsent_.front();
    std::byte* room = tcp_->reserve(packet.used);
    if (room == nullptr) return;
    put_bytes(room, {packet.data, packet.used});
    const std::uint64_t count = take_first();
    buffers_.give_back(packet);
    if (const std::uint64_t mark = tcp_->commit(Urgency::now)) {
      in_tcp_.push_back({mark, count});
    } else {
      left_ = std::max(left_, count);
    }
  }
}

void PacketSender::flush_and_tell() {
  flush();
  on_progress_();
}

void PacketSender::on_tcp_sent(std::uint64_t mark) {
  const auto rest = std::ranges::find_if(in_tcp_, [&](const Handed& each) { return each.tcp_mark > mark; });
  if (rest != in_tcp_.begin()) left_ = std::max(left_, std::prev(rest)->count);
  in_tcp_.erase(in_tcp_.begin(), rest);
  flush_soon();
}

void PacketSender::carry_on(PacketQp* qp) {
  if (std::exchange(line_, qp) == qp) return;
  waiting_ += in_flight_.size();
  unsent_.splice(unsent_.begin(), in_flight_);
  flush_soon();
}

}  // namespace weft::detail::verbs
