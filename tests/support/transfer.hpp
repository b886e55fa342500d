// A scatter-gather put or read together with its memory, which knows what must have moved and what must not.
#pragma once

#include "support/pair.hpp"

#include <array>
#include <ostream>
#include <span>
#include <vector>

namespace weft::test {

enum class Verb : std::uint8_t { put, read };
inline constexpr std::array all_verbs{Verb::put, Verb::read};
/// As in `ProtocolMetrics::protocol`.
const char* name_of(Verb verb);

/// Which way the bytes go, and between which kinds of memory.
struct Way {
  Verb verb;
  Memory local = Memory::heap;
  Memory remote = Memory::heap;
};
std::ostream& operator<<(std::ostream& stream, const Way& way);
std::vector<Way> all_ways();

/// One element, as offsets.
struct Piece {
  std::size_t local;
  std::size_t remote;
  std::size_t size;
};
using Layout = std::vector<Piece>;

Layout one_block(std::size_t size);
/// `count` pieces that take their sizes from `sizes` in turn. None touches another, and each side has its own order.
Layout scattered(std::size_t count, const std::vector<std::size_t>& sizes);
std::size_t total_size(const Layout& layout);

/// The future stands for the data being at its destination, whichever the verb.
Future<void> post(const Endpoint& peer, Verb verb, std::span<const Element> elements, const Signal& signal = {});
Future<void> post(const Endpoint& peer, Verb verb, const Pages& local, const RemotePages& remote,
                  const Signal& signal = {});

/// Two regions just large enough for the layout: the source holds a pattern, and the destination zeroes.
class Transfer {
 public:
  Transfer(Side& initiator, Side& target, const Way& way, Layout layout);

  [[nodiscard]] std::vector<Element> elements() const;
  /// Posts the layout as one list.
  Future<void> start(const Signal& signal = {}) const;

  [[nodiscard]] std::span<std::byte> source() const { return (verb_ == Verb::put ? local : remote).bytes(); }
  [[nodiscard]] std::span<std::byte> destination() const { return (verb_ == Verb::put ? remote : local).bytes(); }
  [[nodiscard]] std::size_t size() const { return total_size(layout_); }

  /// Every piece is in its place, and nothing else in the destination was written.
  [[nodiscard]] ::testing::AssertionResult arrived() const;
  /// Starts it, waits, and checks the destination.
  [[nodiscard]] ::testing::AssertionResult run() const;

  Region local;
  Region remote;
  RemoteRegion key;  ///< `remote`, as the initiator sees it.

 private:
  Endpoint peer_;
  Verb verb_;
  Layout layout_;
  std::uint64_t seed_;
};

/// A pair whose test is repeated for each way that a list can take.
class ListPair : public Pair {
 protected:
  /// Calls `body` for both verbs and all kinds of memory.
  static void for_each_way(const std::function<void(const Way&)>& body);
  /// Calls `body` on a new connection for each choice of packing and, on shm, of copying.
  void for_each_setting(const std::function<void()>& body);
  void for_each_setting_and_way(const std::function<void(const Way&)>& body);
};

}  // namespace weft::test
