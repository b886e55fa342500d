// The application's memory, as a card knows it. Any thread may call.
//
// A region is registered once on a card, with no rights for peers, and stays so until the region is gone. Peers reach
// it through a `KeyExport`, which lasts as long as their key does. That consists of memory windows on the region's
// registration, one for each path of each peer that has shown the key. Where there can be none, it is a registration of
// its own, at an address that only those peers are told.
#pragma once

#include "engine/memory/region_state.hpp"
#include "transports/api/slow_task.hpp"
#include "transports/verbs/card.hpp"

namespace weft::detail::verbs {

/// Some memory on one card, in as many registrations as that takes. Its task makes them. The memory may be freed
/// meanwhile, so it refers to nothing of its owner's.
class RegisteredRange final : public SlowTask, public MemoryAttachment {
 public:
  /// Lets go of GPU memory that is registered only in case it is used again. False if there was none.
  using MakeRoom = std::function<bool()>;

  RegisteredRange(Card& card, std::span<std::byte> memory, unsigned access, const GpuAllocation* gpu,
                  MakeRoom make_room);

  [[nodiscard]] const Card& card() const noexcept { return *card_; }
  [[nodiscard]] std::span<std::byte> memory() const noexcept { return memory_; }
  [[nodiscard]] const GpuAllocation* gpu() const noexcept { return gpu_ ? &*gpu_ : nullptr; }
  [[nodiscard]] bool takes_windows() const noexcept { return (access_ & IBV_ACCESS_MW_BIND) != 0; }
  [[nodiscard]] std::uint64_t part_count() const noexcept { return round_up(memory_.size(), part_size_) / part_size_; }
  [[nodiscard]] bool is_slow() const noexcept { return is_slow_to_register(memory_.size(), gpu_.has_value()); }

  /// Once its task has succeeded: the registration that holds `data`. Cuts `size` down to what lies in it.
  const Registration& find(const std::byte* data, std::uint64_t& size) const noexcept {
    const auto offset = static_cast<std::uint64_t>(data - memory_.data());
    if (parts_.size() == 1) return parts_.front();
    size = std::min(size, part_size_ - offset % part_size_);
    return parts_[offset / part_size_];
  }
  /// Ends the registrations now, although the thread that has made them may still hold this. Nobody has been told of
  /// those that are not done.
  void close() noexcept {
    if (is_done()) parts_.clear();
  }

 private:
  void run() override;
  [[nodiscard]] PoolVector<Registration> register_parts() const;
  [[nodiscard]] Error explain_on_gpu(const Error& failure) const;
  /// As a region's attachment, it holds a reference to itself.
  void end() noexcept override {
    if (!card_->is_inherited()) release();
  }

  std::shared_ptr<Card> card_;
  std::span<std::byte> memory_;
  unsigned access_;
  std::optional<GpuAllocation> gpu_;
  MakeRoom make_room_;
  std::uint64_t part_size_;
  PoolVector<Registration> parts_;
};

/// The ways into the memory behind one key, on one card. It ends with the key, so it is used under a pin.
class KeyExport final : MemoryAttachment, public Pooled {
 public:
  /// Finds the export of the pinned key on that card, or makes it.
  static KeyExport& of(const KeyTable::Pin& pin, Card& card, bool has_atomics);

  /// Opens it to one path by windows on `whole`, which is done and holds the key's memory. Appends all of those to
  /// `windows`, or none.
  Gate::Outcome open_windows(RegisteredRange& whole, Gate& gate, const QpId& qp,
                             PoolVector<std::unique_ptr<Window>>& windows);
  /// Its own registration. The first call has `start(access)` begin that.
  template <class Start>
  RegisteredRange& registered(Start start) {
    std::call_once(registering_, [&] {
      own_ = start(rights_ | (allows(memory_.access, Access::write) ? IBV_ACCESS_LOCAL_WRITE : 0));
    });
    return *own_;
  }

 private:
  KeyExport(const Exposure& memory, Card& card, bool has_atomics);
  ~KeyExport();
  void end() noexcept override {
    if (!card_->is_inherited()) delete this;
  }

  const Exposure& memory_;
  std::shared_ptr<Card> card_;
  unsigned rights_;
  std::mutex mutex_;
  PoolVector<Ref<RegisteredRange>> under_windows_;  // Guarded by the mutex.
  KeyWindows windows_;
  std::once_flag registering_;
  Ref<RegisteredRange> own_;
};

}  // namespace weft::detail::verbs
