// Regions and slices as Python holds them, and the local bytes of an operation.
#pragma once

#include <weft/weft.hpp>

#include "borrowed.hpp"
#include "queue.hpp"

namespace weft::python {

/// A region and the Python object behind it. The region goes first, so no peer reaches memory that was given back.
struct Memory {
  std::unique_ptr<const Borrowed> borrowed;
  Owned<Region> region;
  Access access;
  bool is_writable = true;
  bool is_on_gpu = false;
  bool is_key_out = false;
  std::weak_ptr<Context> context{};  ///< Of registered memory.

  /// Refuses one that was released.
  [[nodiscard]] const Region& open() const;
};

/// `weft.Slice`
struct PySlice {
  Slice slice;
  std::shared_ptr<Memory> memory;  ///< Null in a region that was released.
  /// The memory again, once a view of it has been given out. Some takers keep only this object, and not the view.
  std::shared_ptr<std::pair<std::shared_ptr<Memory>, Slice>> viewed{};

  /// Refuses a region that was released.
  [[nodiscard]] const Slice& get() const;
  [[nodiscard]] PySlice part(std::size_t offset, std::size_t size) const;
};

/// `weft.Region`
struct PyRegion : PySlice {};

/// `weft.RemoteSlice`
struct PyRemoteSlice {
  RemoteSlice slice;
  RemoteRegion region;

  [[nodiscard]] const RemoteSlice& get() const noexcept { return slice; }
  [[nodiscard]] PyRemoteSlice part(std::size_t offset, std::size_t size) const;
};

/// `weft.RemoteRegion`
struct PyRemoteRegion : PyRemoteSlice {};

/// Local bytes, which any thread may hold: a slice, or else a bare range.
struct LocalBytes {
  Slice slice{};
  std::span<std::byte> range{};

  [[nodiscard]] MutableBuffer buffer() const noexcept {
    return slice.size() != 0 ? MutableBuffer{slice} : MutableBuffer{range};
  }
};

enum class Use : std::uint8_t { source, destination };

/// The buffer argument of an operation.
struct LocalArgument {
  LocalArgument(nb::handle object, Use use);

  LocalBytes bytes;
  Keep keep;
  Stream busy_stream;
};

Access access_named(std::string_view name);
std::pair<std::uintptr_t, std::size_t> address_and_length(nb::handle tuple);
/// Before a tensor is registered: a kernel that is still filling it would write over what a peer puts there.
void wait_until_idle(const Context& context, Stream of_tensor);
/// Makes a region of `borrowed->span()`, once its stream is idle. By default peers get all that the memory allows.
PyRegion register_borrowed(const std::shared_ptr<Context>& context, std::unique_ptr<const Borrowed> borrowed,
                           std::optional<Access> access = {});
/// Of a `weft.Region` or a `weft.Grant`, and of nothing else.
std::optional<Key> key_of(nb::handle object);

void bind_memory(nb::module_& module);

}  // namespace weft::python
