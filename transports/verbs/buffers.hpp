// A worker's registered buffers: for packets on their way out and in, and for bytes that a card cannot reach in place.
#pragma once

#include "transports/verbs/card.hpp"

namespace weft::detail::verbs {

class BufferPool final : public failover::PacketPool, Immovable {
  struct Slab;

 public:
  struct Buffer : failover::Packet {
    std::uint32_t sequence = 0;  ///< The sequence number of the request that sends it.
    std::uint32_t ordinal = 0;   ///< Its place among its queue pair's packets.
    Slab* slab = nullptr;

    /// Throws if this is the first use of its slab on that card, and the card refuses.
    [[nodiscard]] ibv_sge piece(Card& card, std::size_t offset, std::size_t size) const {
      return slab->on(card).piece(data + offset, size);
    }
  };

  using BufferList = List<Buffer, failover::Packet>;

  failover::Packet& allocate() override { return take(); }
  void release(failover::Packet& packet) noexcept override { give_back(static_cast<Buffer&>(packet)); }

  Buffer& take() {
    if (free_.empty()) grow(free_, max_packet);
    Buffer& buffer = *pop_front(free_);
    buffer.used = 0;
    return buffer;
  }
  /// Takes a buffer that `card` can reach. At the locked-memory limit only one that is already registered will do, and
  /// it throws if there is none.
  Buffer& take(Card& card) {
    if (free_.empty()) grow(free_, max_packet);
    try {
      free_.front().slab->on(card);
    } catch (const Exception&) {
      const auto known =
          std::ranges::find_if(free_, [&](const Buffer& each) { return each.slab->find(card) != nullptr; });
      if (known == free_.end()) throw;
      give_back(*known);
    }
    return take();
  }
  /// The buffer that came back last is taken first, so that the same few stay hot in the cache.
  void give_back(Buffer& buffer) noexcept {
    buffer.unlink();
    (buffer.slab->is_small ? free_small_ : free_).push_front(buffer);
  }
  /// Only for buffers of full size.
  void give_back(BufferList& buffers) noexcept { free_.splice(free_.begin(), buffers); }
  /// Moves a small packet that has to be kept to a buffer that fits it, in its place in its list. No card may be
  /// reading it.
  void shrink(Buffer& packet, List<failover::Packet>& list) noexcept {
    if (packet.used > small_packet || packet.slab->is_small) return;
    if (free_small_.empty() && !attempt([&] { grow(free_small_, small_packet); })) return;
    Buffer& small = *pop_front(free_small_);
    put_bytes(small.data, {packet.data, packet.used});
    small.used = packet.used;
    small.sequence = packet.sequence;
    small.ordinal = packet.ordinal;
    list.insert(list.iterator_to(packet), small);
    give_back(packet);
  }
  [[nodiscard]] bool is_small() const noexcept { return bytes_ < 16 * mib; }
  /// Whether buffers may be set aside before they are needed. That stops at half of the locked-memory limit.
  [[nodiscard]] bool has_plenty() const noexcept {
    return is_small() &&
           bytes_in_process.load(std::memory_order_relaxed) <= locked_memory_limit().value_or(SIZE_MAX) / 2;
  }
  /// No slab may be larger than what a card registers at once.
  void fit(const Card& card) noexcept {
    slab_buffers_ = std::clamp<std::uint64_t>(card.limits().max_mr_size / max_packet, 1, slab_buffers_);
  }

 private:
  static constexpr std::size_t small_packet = 128;
  /// Of full-sized buffers. Relaxed: it is only an estimate.
  static inline std::atomic<std::size_t> bytes_in_process{0};

  struct Slab {
    Slab(std::size_t count, std::size_t each)
        : size(count * each), is_small(each == small_packet), memory(Mapping::anonymous(size)), buffers(count) {
      if (!is_small) bytes_in_process.fetch_add(size, std::memory_order_relaxed);
    }
    ~Slab() {
      if (!is_small) bytes_in_process.fetch_sub(size, std::memory_order_relaxed);
    }

    [[nodiscard]] const Registration* find(const Card& card) const noexcept {
      for (const auto& [known, registration] : registrations) {
        if (known.get() == &card) return &registration;
      }
      return nullptr;
    }
    const Registration& on(Card& card) {
      if (const Registration* known = find(card)) return *known;
      Registration made = card.register_memory(memory.data(), size, IBV_ACCESS_LOCAL_WRITE);
      return registrations.emplace_back(card.shared_from_this(), std::move(made)).second;
    }

    std::size_t size;
    bool is_small;
    Mapping memory;
    std::vector<Buffer> buffers;
    std::vector<std::pair<std::shared_ptr<Card>, Registration>> registrations;
  };

  void grow(BufferList& list, std::size_t each) {
    const std::size_t count = each == small_packet ? max_packet / small_packet : slab_buffers_;
    Slab& slab = *slabs_.emplace_back(std::make_unique<Slab>(count, each));
    bytes_ += slab.size;
    std::byte* data = slab.memory.data();
    for (Buffer& buffer : slab.buffers) {
      buffer.data = std::exchange(data, data + each);
      buffer.slab = &slab;
      list.push_back(buffer);
    }
  }

  std::size_t slab_buffers_ = 32;
  std::vector<std::unique_ptr<Slab>> slabs_;
  std::size_t bytes_ = 0;
  BufferList free_;
  BufferList free_small_;
};

using Buffer = BufferPool::Buffer;
using BufferList = BufferPool::BufferList;

}  // namespace weft::detail::verbs
