// What a transfer of NIXL's moves: two descriptor lists, or indices into two prepared ones.
#pragma once

#include <weft/weft.hpp>

#include "nixl_addresses.hpp"

namespace weft::python::nixl {

/// Keeps the local memory. Use it and let it go with the GIL held.
class Payload {
 public:
  Payload() = default;
  Payload(const Payload&) = delete;
  Payload& operator=(const Payload&) = delete;
  virtual ~Payload() = default;

  virtual Future<void> move(const Endpoint& peer, bool is_read, const Signal& signal) const = 0;
  /// The local regions that it uses.
  [[nodiscard]] virtual std::vector<Extent> extents() const = 0;
  /// True only if the map has all of those. It is quick, and may be false although it has.
  virtual bool is_surely_in(const AddressMap& memory) const = 0;
  /// As NIXL's telemetry counts them.
  [[nodiscard]] virtual std::size_t descriptors() const = 0;

 protected:
  static Future<void> move_sides(const Endpoint& peer, bool is_read, const Signal& signal, const auto&... sides) {
    return is_read ? peer.read(sides..., signal) : peer.put(sides..., signal, Completion::visible_at_target);
  }
};

/// Refuses two lists whose descriptors do not pair up.
void require_equal_lengths(const Descriptors& local, const Descriptors& remote);
std::shared_ptr<const Payload> payload_of(const Descriptors& local, AddressMap& mine, const Descriptors& remote,
                                          AddressMap& theirs);

/// A `_PreparedList`, and the descriptors that a transfer takes from it.
struct Selection {
  /// Copies the indices, and leaves it to `payload_of` to check them against the list.
  Selection(nb::handle prepared, nb::handle given);

  nb::object list;
  std::vector<std::uint32_t> indices;
  std::uint32_t highest = 0;
  nb::handle given_indices;  ///< For errors, during the call that gave them.
};

/// With `merges`, descriptors that follow each other on both sides count as one.
std::shared_ptr<const Payload> payload_of(Selection local, Selection remote, bool merges);

}  // namespace weft::python::nixl
