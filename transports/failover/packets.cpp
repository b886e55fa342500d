// Filling packets, and handing them to a link or to the backup lane.
#include "transports/failover/packets.hpp"

#include "engine/support/assert.hpp"

namespace weft::detail::failover {

PacketSender::~PacketSender() {
  unsent_.splice(unsent_.end(), in_flight_);
  while (!unsent_.empty()) pool_.release(unsent_.front());
}

std::byte* PacketSender::append_record(RecordType type, std::size_t size) {
  const std::size_t whole = sizeof(RecordHead) + round_up(size, 8);
  if (open_ == nullptr || open_->used + whole > max_packet) {
    WEFT_ASSERT(size <= max_record);
    open_ = &pool_.allocate();
    unsent_.push_back(*open_);
    ++waiting_;
    put_bytes(open_->data, bytes_of(made_++));
    open_->used = sizeof made_;
  }
  std::byte* at = open_->data + std::exchange(open_->used, open_->used + whole);
  std::memset(at + whole - 8, 0, 8);  // The padding must not show what the buffer held for another peer.
  return put_bytes(at, bytes_of(RecordHead{type, static_cast<std::uint32_t>(size)}));
}

std::byte* PacketSender::append_control(std::uint32_t type, std::size_t size) {
  return append_record(static_cast<RecordType>(static_cast<std::uint32_t>(RecordType::first_control) + type), size);
}

void PacketSender::send_record(RecordType type, std::string_view reason) {
  const Bytes text = bytes_of_reason(reason);
  put_bytes(append_record(type, text.size()), text);
  flush_soon();
}

/// So many packets have left the front of `unsent_`. Returns the count of all packets up to the last of them.
std::uint64_t PacketSender::count_as_taken(std::size_t packets) noexcept {
  waiting_ -= packets;
  if (waiting_ == 0) open_ = nullptr;
  return made_ - waiting_;
}

void PacketSender::flush() {
  if (link_ == nullptr) return flush_to_backup();
  count_as_taken(link_->transmit(unsent_, in_flight_));
  count_sent();
}

void PacketSender::count_sent() noexcept {
  if (link_ != nullptr) sent_ = std::max(sent_, made_ - waiting_ - link_->unfinished());
}

/// The backup lane delivers its frames reliably, so a packet is released as soon as it is copied there.
void PacketSender::flush_to_backup() {
  while (backup_ != nullptr && !unsent_.empty()) {
    Packet& packet = unsent_.front();
    std::byte* room = backup_->reserve(packet.used);
    if (room == nullptr) return;
    put_bytes(room, {packet.data, packet.used});
    pool_.release(packet);
    const std::uint64_t packets = count_as_taken(1);
    if (const std::uint64_t mark = backup_->commit(Urgency::now)) {
      pending_marks_.push_back({mark, packets});
    } else {
      sent_ = std::max(sent_, packets);
    }
  }
}

void PacketSender::flush_and_notify() {
  flush();
  on_flushed_();
}

void PacketSender::on_backup_sent(std::uint64_t mark) {
  const auto rest = std::ranges::upper_bound(pending_marks_, mark, {}, &PendingMark::backup_mark);
  if (rest != pending_marks_.begin()) sent_ = std::max(sent_, std::prev(rest)->packets);
  pending_marks_.erase(pending_marks_.begin(), rest);
  flush_soon();
}

void PacketSender::set_link(PacketLink* link) {
  if (std::exchange(link_, link) == link) return;
  waiting_ += in_flight_.size();
  unsent_.splice(unsent_.begin(), in_flight_);
  flush_soon();
}

}  // namespace weft::detail::failover
