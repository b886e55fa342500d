// What stands behind the public memory handles, and the domain that they all belong to.
#pragma once

#include <weft/buffer.hpp>

#include <map>
#include <memory>
#include <mutex>

#include "engine/memory/internals.hpp"
#include "engine/memory/key_table.hpp"

namespace weft::detail {

class GrantState;

/// A context's memory: its identity, its key table and its allocated regions. Any thread may call.
class Domain : public std::enable_shared_from_this<Domain>, Immovable {
 public:
  [[nodiscard]] Region allocate(std::size_t size, Access access);
  [[nodiscard]] Region register_memory(std::span<std::byte> memory, Access access, bool is_writable, Location location,
                                       const GpuAllocation& gpu = {});
  /// Stands for a bare buffer in GPU memory, for the length of one operation. It has no key.
  [[nodiscard]] Ref<RegionState> wrap(std::span<std::byte> memory, const GpuAllocation& gpu);
  /// The allocated region that holds these bytes, if one does.
  [[nodiscard]] Ref<RegionState> find_allocated(const std::byte* data, std::size_t size);

  /// The GPU that holds the largest region of GPU memory that the context has had, if there was one.
  [[nodiscard]] std::optional<std::uint8_t> main_gpu();

  const ContextId id = random_value<ContextId>();
  KeyTable keys;

 private:
  friend RegionState;
  std::mutex mutex_;  // Also guards each region's grants.
  std::map<const std::byte*, RegionState*> allocated_;
  std::pair<std::size_t, std::uint8_t> largest_on_gpu_{};
};

class RegionState final : public Counted {
 public:
  /// Allocated memory.
  RegionState(std::shared_ptr<Domain> domain, std::size_t size, Access access);
  /// The caller's memory.
  RegionState(std::shared_ptr<Domain> domain, std::span<std::byte> memory, Access access, bool is_writable,
              Location location, const GpuAllocation& gpu);
  ~RegionState() override;

  static RegionState* of(Counted* state) noexcept { return static_cast<RegionState*>(state); }

  [[nodiscard]] std::byte* data() const noexcept { return memory_.data(); }
  [[nodiscard]] std::size_t size() const noexcept { return memory_.size(); }
  [[nodiscard]] Location location() const noexcept { return location_; }
  [[nodiscard]] Access access() const noexcept { return access_; }
  [[nodiscard]] bool is_writable() const noexcept { return is_writable_; }
  [[nodiscard]] Domain& domain() const noexcept { return *domain_; }

  /// Null for host memory.
  [[nodiscard]] const GpuAllocation* gpu() const noexcept { return gpu_.size != 0 ? &gpu_ : nullptr; }
  /// Of the caller's memory: `Sharing::pinned_host` if it was pinned when it was registered.
  [[nodiscard]] Sharing sharing() const noexcept { return gpu_.sharing; }
  /// Whether it is GPU memory that the caller has freed.
  [[nodiscard]] bool is_freed() const noexcept { return gpu_.size != 0 && !Gpus::get()->is_intact(gpu_); }

  /// Whether the peers of `domain` can map it.
  [[nodiscard]] bool is_shared_in(const Domain& domain) const noexcept { return file_ && domain_.get() == &domain; }
  /// To the workers of another context, allocated memory is like any other.
  [[nodiscard]] Location location_in(const Domain& domain) const noexcept {
    return file_ && domain_.get() != &domain ? Location{} : location_;
  }
  [[nodiscard]] int file() const noexcept { return file_.get(); }
  /// Live in the key table for as long as the memory is, which tells peers when to unmap it.
  [[nodiscard]] std::uint64_t file_id() const noexcept { return file_entry_.id(); }

  [[nodiscard]] Key key() const { return key_for(handle_, 0, size(), access_, false); }
  [[nodiscard]] bool is_own_key(const Handle& handle) const noexcept { return handle == handle_; }
  [[nodiscard]] Key key_for(const Handle& handle, std::size_t offset, std::size_t size, Access access,
                            bool is_grant) const;
  [[nodiscard]] Handle expose(std::size_t offset, std::size_t size, Access access, bool is_guarded,
                              const ByteRanges* mask = nullptr) const;

  void add(GrantState& grant);
  void remove(GrantState& grant) noexcept;
  /// Ends the region's key and grants.
  void close() noexcept;
  /// Whether it has been closed. Slices and page tables still hold such a region, but nothing may open it again.
  [[nodiscard]] bool is_released() const noexcept { return is_released_; }

  /// They end with this object.
  [[nodiscard]] Attachments& attachments() const noexcept { return attachments_; }

 private:
  friend Domain;
  [[nodiscard]] bool is_reached_by_own_gpu() const noexcept {
    return gpu() != nullptr || sharing() == Sharing::pinned_host;
  }
  void await_quiet(const std::vector<Handle>& handles) const noexcept;

  std::span<std::byte> memory_;
  Location location_;
  Access access_;
  bool is_writable_ = true;
  std::atomic<bool> is_released_ = false;
  std::shared_ptr<Domain> domain_;
  Fd file_;
  Mapping mapping_;
  int process_ = 0;
  Handle file_entry_;
  Handle handle_;
  List<GrantState> grants_;
  GpuAllocation gpu_;
  mutable Attachments attachments_;
  std::vector<Handle> dropped_in_use_;  // Grants of GPU memory that were dropped while a copy was under way.
};

class GrantState final : public Counted, public Link<GrantState> {
 public:
  /// With a mask, only its bytes are open, counting from `first`. Throws unless the region can give that much.
  static Ref<GrantState> make(RegionState& owner, std::size_t first, std::size_t length, Access rights,
                              std::shared_ptr<const ByteRanges> mask = {});
  ~GrantState() override;

  [[nodiscard]] Key key() const { return region->key_for(handle, offset, size, access, true); }

  const Ref<RegionState> region;
  const std::size_t offset;
  const std::size_t size;
  const Access access;
  const std::shared_ptr<const ByteRanges> mask;
  const Handle handle;

 private:
  GrantState(RegionState& owner, std::size_t first, std::size_t length, Access rights,
             std::shared_ptr<const ByteRanges> open_bytes);
};

/// Withdraws them all at once, and completes when no peer is in the middle of a copy through any.
Future<void> revoke_grants(std::span<const Ref<GrantState>> grants);

class RemoteState final : public Counted, public KeyFields {
 public:
  explicit RemoteState(const KeyFields& fields) : KeyFields(fields) {}
  static const RemoteState* of(const Counted* state) noexcept { return static_cast<const RemoteState*>(state); }
};

RemoteRegion import_key(Bytes key);

}  // namespace weft::detail
