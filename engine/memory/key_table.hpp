// A context's table of the memory that peers may reach: regions, grants, and the windows of rendezvous in progress.
//
// Each entry has two halves. The private half, with the secret, is what this context's workers check when they serve
// a peer. The public half lies in a memory file that peers on this host map read-only, so that they can check a key
// themselves before and after they copy.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "engine/memory/attachments.hpp"
#include "engine/memory/byte_ranges.hpp"
#include "engine/memory/key_view.hpp"
#include "engine/memory/mapping.hpp"

namespace weft::detail {

class RegionState;

/// The memory that one key opens, and what a peer may do with it.
struct Exposure {
  std::byte* data = nullptr;
  std::uint64_t size = 0;
  Access access = Access::none;
  /// A peer that writes by itself must announce each use and be stoppable, so that the owner can take it back.
  bool is_guarded = false;
  /// The allocated region that holds it, if any.
  const RegionState* shared = nullptr;
  /// For GPU memory, its allocation.
  const GpuAllocation* gpu = nullptr;
  /// The region of any kind that holds it, if any.
  const RegionState* region = nullptr;
  /// For a grant of scattered pages, the only bytes that are open.
  const ByteRanges* mask = nullptr;

  [[nodiscard]] bool covers(std::uint64_t offset, std::uint64_t length) const noexcept {
    return fits(offset, length, size) && (mask == nullptr || mask->covers(offset, length));
  }
};

/// A peer or a GPU that can copy to and from this context's memory without its workers.
class DirectPeer {
 public:
  virtual ~DirectPeer() = default;
  /// Whether it lives and is using that entry now, which is guarded or GPU memory. 0 asks about any entry.
  /// Any thread may call.
  [[nodiscard]] virtual bool is_using(std::uint64_t entry) const noexcept = 0;
};

/// Makes, checks and withdraws the keys of one context. Any thread may call.
class KeyTable : Immovable {
  struct Entry;

 public:
  /// The processor must never touch GPU memory, whatever a peer asks for.
  enum class Reach : std::uint8_t { host_only, gpu_too };

  /// Keeps an entry's memory from being withdrawn. Hold it for one copy or one system call, never across a wait.
  class Pin : Immovable {
   public:
    Pin(KeyTable& table, const Handle& handle, Access wanted, Reach reach = Reach::host_only) noexcept;
    ~Pin();

    [[nodiscard]] Refusal refusal() const noexcept { return refusal_; }
    explicit operator bool() const noexcept { return refusal_ == Refusal::none; }
    const Exposure& operator*() const noexcept { return *exposure_; }
    const Exposure* operator->() const noexcept { return exposure_; }
    /// What devices hold on the entry, such as a card's memory window. Withdrawing the entry ends them.
    [[nodiscard]] Attachments& attachments() const noexcept;

   private:
    Entry* entry_ = nullptr;
    const Exposure* exposure_ = nullptr;
    Refusal refusal_ = Refusal::gone;
  };

  KeyTable();

  /// An empty handle if the table is full.
  Handle expose(const Exposure& exposure);
  /// On return no worker of this context touches the memory through `handle`, nor does a card, and no direct
  /// peer starts to. Withdrawing twice is harmless. True if it was open, and a `Pin` has held it.
  bool withdraw(const Handle& handle) noexcept;
  /// After `withdraw`: true once no direct peer is still in the middle of a copy.
  [[nodiscard]] bool is_quiet(const Handle& handle);

  void add(std::shared_ptr<const DirectPeer> peer);
  /// For a peer that will start no new use. It is forgotten once the present one has ended.
  void retire(const DirectPeer& peer);

  /// Call after changing a word that may be a counter.
  void counter_moved() const noexcept {
    // Sequentially consistent, like the change itself and the watcher's side: no wake-up is lost.
    if (public_table().sleeping_watchers.load() != 0) ring_event_fd(counter_bell_.get());
  }
  [[nodiscard]] PublicTable& public_table() const noexcept { return *reinterpret_cast<PublicTable*>(public_.data()); }
  [[nodiscard]] int public_fd() const noexcept { return public_file_.get(); }
  [[nodiscard]] int counter_bell() const noexcept { return counter_bell_.get(); }

 private:
  struct KnownPeer {
    std::shared_ptr<const DirectPeer> peer;
    bool is_retired;
  };
  [[nodiscard]] Entry& entry(std::uint32_t slot) const noexcept;
  std::uint64_t next_secret();
  void forget_retired_peers();

  Fd public_file_;
  Mapping public_;
  Mapping private_;
  Fd counter_bell_;
  std::atomic<std::uint32_t> slots_used_{0};

  std::mutex mutex_;
  std::uint32_t first_free_ = PublicTable::capacity;
  std::array<std::uint64_t, 32> secrets_{};
  std::size_t secrets_left_ = 0;
  std::vector<KnownPeer> peers_;
};

/// The error to report when `KeyTable::expose` finds the table full.
Error keys_used_up();

}  // namespace weft::detail
