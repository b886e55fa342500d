// The peer's memory as this process can reach it: mapped, or read with process_vm_readv.
#pragma once

#include <unordered_map>

#include "transports/shm/link.hpp"
#include "transports/shm/permit.hpp"

namespace weft::detail::shm {

class PeerMemory : Immovable {
 public:
  /// Tells the owner that this end is writing through a guarded key, under its `Permit`. A reader says nothing: it
  /// checks the permit after its copy.
  class Announcement : Immovable {
   public:
    // Sequentially consistent: either the owner's revocation sees this, or the permit's check sees the revocation.
    Announcement(const PeerMemory& memory, const KeyView& view) noexcept : word_(memory.mine_.entry_in_use) {
      word_.store(view.id);
    }
    ~Announcement() {
      hint_release(&word_);
      // Release: the copy happens before the owner learns, in `RingLink::is_using`, that it has ended.
      word_.store(0, std::memory_order_release);
    }

   private:
    std::atomic<std::uint64_t>& word_;
  };

  enum class FileState : std::uint8_t { unknown, asked_for, mapped, unmappable };

  /// `cached` is the lane's. It is cleared whenever something is unmapped.
  PeerMemory(const RingLink& link, CachedMapping& cached) noexcept
      : link_(link), cached_(cached), keys_(link.their_keys()), mine_(link.mine()), theirs_(link.theirs()) {}

  /// Empty if the key is not live, and mapped if its file is. The view may be out of date, which its permit finds out,
  /// and lasts until the next call.
  const KeyView& find(const Handle& key) noexcept {
    KeyView& view = views_[key.slot % views_.size()];
    return view.id == key.id() && view.mapped != nullptr ? view : load(key, view);
  }

  /// For a key whose view is not empty.
  [[nodiscard]] Permit permit(const Handle& key) const noexcept {
    return {&generation_of(key), key.generation, theirs_.is_closed};
  }

  /// Lets callers make so many small copies through `view` inline. It has to be mapped, and not guarded.
  void cache(const Handle& key, const KeyView& view, std::int64_t copies) noexcept {
    cached_ = {copies, &generation_of(key), &theirs_.is_closed, view};
  }

  [[nodiscard]] FileState state_of(std::uint64_t file) const;
  /// Empty unless it is mapped.
  [[nodiscard]] std::span<std::byte> bytes_of_file(std::uint64_t file) const;
  void set_state(std::uint64_t file, FileState state);
  /// Maps a file that the peer has sent. Returns why that failed, or nothing.
  std::string add_file(std::uint64_t file, const Fd& descriptor);
  /// Unmaps what the peer has freed.
  void sweep();

  /// Reads `remote` into `local`, which have the same sizes and are used up. Returns 0 or an `errno` value.
  /// With a permit, no byte is read after that has ended, and `ECANCELED` says that none was read at all.
  [[nodiscard]] int pull(std::span<iovec> local, std::span<iovec> remote, const Permit* permit) const noexcept;

 private:
  struct File {
    FileState state = FileState::unknown;
    Mapping mapping;
  };
  [[gnu::noinline]] const KeyView& load(const Handle& key, KeyView& view) noexcept;
  [[nodiscard]] const std::atomic<std::uint32_t>& generation_of(const Handle& key) const noexcept {
    return keys_.reaching(key.id())->entries[key.slot].generation;
  }

  const RingLink& link_;
  CachedMapping& cached_;
  const local::PeerKeys& keys_;
  Side& mine_;
  const Side& theirs_;
  std::array<KeyView, 8> views_{};
  std::unordered_map<std::uint64_t, File> files_;
};

}  // namespace weft::detail::shm
