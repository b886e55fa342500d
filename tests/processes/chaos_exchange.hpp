// The checked exchanges between a client and a server in the chaos run and the soak.
#pragma once

#include "processes/party.hpp"

#include <cstring>

namespace weft::test {

/// A connection carries several streams at once, each in a window of its own in one region at the server.
inline constexpr std::size_t chaos_streams = 3;
inline constexpr std::size_t chaos_window = 512 * KiB;
inline constexpr std::size_t chaos_words = chaos_streams * chaos_window;  ///< Where the streams' counters lie.

/// The server's active messages. Each is answered under its seed as the tag.
enum ChaosRequest : std::uint16_t { check_payload = 1, grant_window, revoke_window };

/// What a put's note says has been written, or what a request is about.
struct Written {
  std::uint64_t offset;
  std::uint64_t size;
  std::uint64_t seed;
};

/// A node may be killed at any moment, so it must not keep a fault for later.
void insist(const ::testing::AssertionResult& result, std::string_view what);
void insist(bool is_so, std::string_view what);

template <class Value>
Value read_as(std::span<const std::byte> bytes) {
  Value value{};
  insist(bytes.size() == sizeof value, "a header or note has its size");
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

/// The steps of a stream. Each moves the pattern for `what.seed` from the first half of `local` and checks it.
struct Exchange {
  [[nodiscard]] Slice source() const { return local.slice(0, what.size); }
  [[nodiscard]] Slice room() const { return local.slice(chaos_window, what.size); }

  Future<void> by_tag();
  Future<void> by_active_message();
  Future<void> by_put_and_read();
  Future<void> by_lists();
  Future<void> by_pages();
  Future<void> by_grant();
  Future<void> by_abort_and_put();
  Future<void> by_atomics();
  static constexpr std::array kinds{
      &Exchange::by_tag,   &Exchange::by_active_message, &Exchange::by_put_and_read,  &Exchange::by_lists,
      &Exchange::by_pages, &Exchange::by_grant,          &Exchange::by_abort_and_put, &Exchange::by_atomics};

  /// Gives the size of the answer.
  [[nodiscard]] Future<std::size_t> ask(ChaosRequest request, ConstBuffer payload = {},
                                        MutableBuffer answer = {}) const;

  const Context& context;
  Endpoint peer;
  const Region& local;
  RemoteRegion remote;
  RemoteSlice word;
  std::uint64_t count = 0;  ///< What the word must hold.
  Written what{};
};

}  // namespace weft::test
