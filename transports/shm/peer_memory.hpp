// The peer's memory as this process can reach it: mapped, or read with process_vm_readv.
#pragma once

#include <sys/uio.h>

#include <unordered_map>

#include "transports/api/cached_mapping.hpp"
#include "transports/shm/link.hpp"

namespace weft::detail::shm {

class PeerMemory : Immovable {
 public:
  /// The right to copy through a view, for the length of one copy.
  class Use : Immovable {
   public:
    Use(const PeerMemory& memory, const KeyView& view) noexcept
        : memory_(memory), id_(view.id), is_guarded_(view.is_guarded != 0) {
      // Sequentially consistent: either the owner's revocation sees this, or the check below sees the revocation.
      if (is_guarded_) memory_.mine_.entry_in_use.store(id_);
    }
    ~Use() {
      if (!is_guarded_) return;
      hint_release(&memory_.mine_.entry_in_use);
      // Release: the copy happens before the owner learns, in `RingLink::is_using`, that it has ended.
      memory_.mine_.entry_in_use.store(0, std::memory_order_release);
    }
    /// Check before a copy, and again after a read, whose source may have been given up meanwhile.
    [[nodiscard]] bool is_allowed() const noexcept { return memory_.keys_.is_live(id_) && !memory_.theirs_.is_closed; }

   private:
    const PeerMemory& memory_;
    std::uint64_t id_;
    bool is_guarded_;
  };

  enum class FileState : std::uint8_t { unknown, asked_for, mapped, unmappable };

  /// `cached` is the lane's. It is cleared whenever something is unmapped.
  PeerMemory(const RingLink& link, CachedMapping& cached) noexcept
      : link_(link), cached_(cached), keys_(link.their_keys()), mine_(link.mine()), theirs_(link.theirs()) {}

  /// Empty if the key is not live, and mapped if its file is. The view may be out of date, which a `Use` finds out, and
  /// lasts until the next call.
  const KeyView& find(const Handle& key) noexcept {
    KeyView& view = views_[key.slot % views_.size()];
    return view.id == key.id() && view.mapped != nullptr ? view : load(key, view);
  }

  /// Lets callers make so many small copies through `view` inline. It has to be mapped, and not guarded.
  void cache(const Handle& key, const KeyView& view, std::int64_t copies) noexcept {
    cached_ = {copies, &keys_.entries[key.slot].generation, &theirs_.is_closed, view};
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
  [[nodiscard]] int pull(std::span<iovec> local, std::span<iovec> remote) const noexcept;

 private:
  struct File {
    FileState state = FileState::unknown;
    Mapping mapping;
  };
  [[gnu::noinline]] const KeyView& load(const Handle& key, KeyView& view) noexcept;

  const RingLink& link_;
  CachedMapping& cached_;
  const PublicTable& keys_;
  Side& mine_;
  const Side& theirs_;
  std::array<KeyView, 8> views_{};
  std::unordered_map<std::uint64_t, File> files_;
};

}  // namespace weft::detail::shm
