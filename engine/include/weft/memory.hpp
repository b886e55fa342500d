// Memory that Weft knows: regions here and at a peer, slices of them, and the keys and grants that open them.
#pragma once

#include <weft/future.hpp>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace weft {

/// What a peer may do through a key. Adding to a counter needs `write`; an atomic returns a value, so it needs both.
enum class Access : std::uint8_t { none = 0, read = 1, write = 2, read_write = 3 };

/// A short byte string that lets a peer reach memory. Send it by any means; `Context::import_key` opens it.
/// It holds for this life of the exporting context, over any connection, until its region or grant goes.
class Key {
 public:
  /// No key is longer, so a buffer of this size can receive any.
  static constexpr std::size_t max_size = 256;

  [[nodiscard]] const std::byte* data() const noexcept { return bytes_.data(); }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] const std::byte* begin() const noexcept { return data(); }
  [[nodiscard]] const std::byte* end() const noexcept { return data() + size_; }
  /// The same key in hexadecimal, for JSON or a command line. `import_key` takes either form.
  [[nodiscard]] std::string text() const;

 private:
  friend detail::Internals;
  std::array<std::byte, max_size> bytes_{};
  std::size_t size_ = 0;
};

namespace detail {
/// An offset and a length in a region, which it keeps alive. The operation that uses it checks the bounds.
class SliceBase {
 public:
  [[nodiscard]] std::size_t offset() const noexcept { return offset_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  /// Not part of the API.
  [[nodiscard]] Counted* detail_region() const noexcept { return region_.get(); }

 protected:
  SliceBase() = default;
  SliceBase(Ref<Counted> region, std::size_t offset, std::size_t size)
      : region_(std::move(region)), offset_(offset), size_(size) {}

 private:
  Ref<Counted> region_;
  std::size_t offset_ = 0;
  std::size_t size_ = 0;
};
}  // namespace detail

/// Part of a local region.
class Slice : public detail::SliceBase {
 public:
  Slice() = default;
  /// Throws `Errc::out_of_bounds` if the slice reaches outside its region.
  [[nodiscard]] std::span<std::byte> bytes() const;

 private:
  friend class Region;
  using SliceBase::SliceBase;
};

/// Part of a peer's region.
class RemoteSlice : public detail::SliceBase {
 public:
  RemoteSlice() = default;

 private:
  friend class RemoteRegion;
  using SliceBase::SliceBase;
};

/// A key for one request, which its owner can take back. Dropping a grant revokes it without waiting.
class Grant {
 public:
  Grant() = default;
  Grant(Grant&&) noexcept = default;
  Grant& operator=(Grant&&) noexcept = default;
  ~Grant() = default;

  /// The importer sees the granted bytes as a whole region, starting at offset 0.
  [[nodiscard]] Key key() const&;
  [[nodiscard]] Key key() const&& = delete;  ///< The key of a temporary would end with the statement.

  /// Completes when nothing more can land or be read through the grant; later use fails with `Errc::revoked`.
  /// A peer that is stopped in mid-copy holds this up for about 0.1 s, but nothing can call back a read by CUDA's
  /// driver. If one has not ended after 5 s, this fails with `Errc::timed_out`, and may be called again.
  /// Any thread may call, and no worker needs to run. Cancelling ends the wait, never the revocation.
  Future<void> revoke();

 private:
  friend class Region;
  detail::Ref<detail::Counted> state_;
};

/// Memory from `Context::allocate` or `Context::register_memory`. Any thread may use a region.
///
/// Destroying it ends its key and grants at once, so registered memory may be freed afterwards. Allocated memory stays
/// until its last slice and operation are gone too, and a put that a peer on shm had begun may still land in it.
/// For GPU memory it first waits for copies that a GPU has begun through those keys, and calls off those yet to begin.
class Region {
 public:
  Region() = default;
  Region(Region&&) noexcept = default;
  Region& operator=(Region&& other) noexcept;
  ~Region() { release(); }

  [[nodiscard]] std::byte* data() const noexcept;
  [[nodiscard]] std::size_t size() const noexcept;
  [[nodiscard]] std::span<std::byte> bytes() const noexcept { return {data(), size()}; }
  [[nodiscard]] Slice slice(std::size_t offset, std::size_t size) const { return {state_, offset, size}; }
  /// The whole region.
  operator Slice() const { return slice(0, size()); }

  /// Opens the whole region, with the rights that it was made with.
  [[nodiscard]] Key key() const&;
  [[nodiscard]] Key key() const&& = delete;  ///< The key of a temporary would end with the statement.
  /// Opens part of the region until revoked. `access` cannot exceed the region's own rights.
  [[nodiscard]] Grant grant(std::size_t offset, std::size_t size, Access access) const&;
  [[nodiscard]] Grant grant(std::size_t offset, std::size_t size, Access access) const&& = delete;
  /// Opens all of it until revoked, with the region's rights.
  [[nodiscard]] Grant grant() const&;
  [[nodiscard]] Grant grant() const&& = delete;  ///< A grant ends with its region, as a key does.

  /// What the destructor does.
  void release() noexcept;

 private:
  friend detail::Internals;
  friend class ConstBuffer;
  detail::Ref<detail::Counted> state_;
};

/// A peer's memory, from `Context::import_key`. Copyable, and good for any endpoint that reaches the key's context.
class RemoteRegion {
 public:
  RemoteRegion() = default;

  [[nodiscard]] std::size_t size() const noexcept;
  /// Where the first byte lies in its owner's process, for programs that name a peer's memory by address.
  [[nodiscard]] std::uint64_t address() const noexcept;
  [[nodiscard]] Access access() const noexcept;
  [[nodiscard]] RemoteSlice slice(std::size_t offset, std::size_t size) const { return {state_, offset, size}; }
  /// The whole region.
  operator RemoteSlice() const { return slice(0, size()); }

 private:
  friend detail::Internals;
  detail::Ref<detail::Counted> state_;
};

/// One entry of a scatter-gather list: two slices of equal length.
struct Element {
  Element() = default;
  Element(Slice local_slice, RemoteSlice remote_slice)
      : local(std::move(local_slice)), remote(std::move(remote_slice)) {}
  Slice local;
  RemoteSlice remote;
};

}  // namespace weft
