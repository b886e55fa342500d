// The peer's memory as this process can reach it: mapped, or read with process_vm_readv.
#pragma once

#include <sys/uio.h>

#include <unordered_map>

#include "engine/memory/race_hints.hpp"
#include "transports/api/shortcut.hpp"
#include "transports/shm/link.hpp"

namespace weft::detail::shm {

class PeerMemory : Immovable {
 public:
  /// An entry of the peer's key table.
  struct View {
    std::uint64_t id = 0;
    std::byte* mapped = nullptr;  ///< Null unless its file is mapped here.
    std::uint64_t size = 0;
    Access access = Access::none;
    bool is_guarded = false;
    std::uint64_t address = 0;
    std::uint64_t file = 0;
  };

  /// The right to copy through a view, for the length of one copy.
  class Use : Immovable {
   public:
    Use(const PeerMemory& memory, const View& view) noexcept
        : memory_(memory), id_(view.id), is_guarded_(view.is_guarded) {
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

  /// It closes `shortcut` before it unmaps anything.
  PeerMemory(const RingLink& link, Shortcut& shortcut) noexcept
      : link_(link), shortcut_(shortcut), keys_(link.their_keys()), mine_(link.mine()), theirs_(link.theirs()) {}

  /// Null if there is no such entry. The view may be out of date, which a `Use` finds out, and lasts until the next
  /// call.
  const View* find(const Handle& key) noexcept {
    View& view = views_[key.slot % views_.size()];
    return view.id == key.id() && view.mapped != nullptr ? &view : load(key, view);
  }

  /// For a view of `key` that is mapped, allowed and not guarded.
  void open_shortcut(const Handle& key, const View& view, std::int64_t copies) noexcept {
    shortcut_ = {.id = view.id,
                 .copies_left = copies,
                 .mapped = view.mapped,
                 .size = view.size,
                 .access = view.access,
                 .generation = &keys_.entries[key.slot].generation,
                 .is_closed = &theirs_.is_closed};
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
  [[gnu::noinline]] const View* load(const Handle& key, View& view) noexcept;

  const RingLink& link_;
  Shortcut& shortcut_;
  const PublicTable& keys_;
  Side& mine_;
  const Side& theirs_;
  std::array<View, 8> views_{};
  std::unordered_map<std::uint64_t, File> files_;
};

}  // namespace weft::detail::shm
