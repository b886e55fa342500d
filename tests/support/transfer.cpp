// Laying out, posting and checking scatter-gather transfers.
#include "support/transfer.hpp"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <random>

namespace weft::test {
namespace {

std::size_t extent(const Layout& layout, std::size_t Piece::* side) {
  std::size_t end = 1;
  for (const Piece& piece : layout) end = std::max(end, piece.*side + piece.size);
  return end;
}

void place_apart(Layout& layout, std::size_t Piece::* side, unsigned seed) {
  // Odd, so that the pieces get every alignment.
  constexpr std::size_t gap = 3;
  std::vector<std::size_t> order(layout.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937{seed});
  std::size_t offset = 0;
  for (const std::size_t index : order) {
    layout[index].*side = offset;
    offset += layout[index].size + gap;
  }
}

/// Each transfer has its own pattern, so that bytes left over from another never pass for its own.
std::uint64_t next_seed() {
  static std::atomic<std::uint64_t> seed{1000};
  return ++seed;
}

}  // namespace

const char* name_of(Verb verb) { return verb == Verb::put ? "put" : "read"; }

std::ostream& operator<<(std::ostream& stream, const Way& way) {
  return stream << name_of(way.verb) << " with " << way.local << " here and " << way.remote << " there";
}

std::vector<Way> all_ways() {
  std::vector<Way> ways;
  for (const Verb verb : all_verbs) {
    for (const Memory local : all_memory) {
      for (const Memory remote : all_memory) ways.push_back({verb, local, remote});
    }
  }
  return ways;
}

Layout one_block(std::size_t size) { return {{0, 0, size}}; }

Layout scattered(std::size_t count, const std::vector<std::size_t>& sizes) {
  Layout layout(count);
  for (std::size_t i = 0; i < count; ++i) layout[i].size = sizes[i % sizes.size()];
  place_apart(layout, &Piece::local, 1);
  place_apart(layout, &Piece::remote, 2);
  return layout;
}

std::size_t total_size(const Layout& layout) {
  std::size_t total = 0;
  for (const Piece& piece : layout) total += piece.size;
  return total;
}

Future<void> post(const Endpoint& peer, Verb verb, std::span<const Element> elements, const Signal& signal) {
  return verb == Verb::put ? peer.put(elements, signal, Completion::visible_at_target) : peer.read(elements, signal);
}

Future<void> post(const Endpoint& peer, Verb verb, const Pages& local, const RemotePages& remote,
                  const Signal& signal) {
  return verb == Verb::put ? peer.put(local, remote, signal, Completion::visible_at_target)
                           : peer.read(local, remote, signal);
}

Transfer::Transfer(Side& initiator, Side& target, const Way& way, Layout layout)
    : local(initiator.memory(way.local, extent(layout, &Piece::local))),
      remote(target.memory(way.remote, extent(layout, &Piece::remote))),
      key(initiator.import(remote)),
      peer_(initiator.peer),
      verb_(way.verb),
      layout_(std::move(layout)),
      seed_(next_seed()) {
  fill(source(), seed_);
}

std::vector<Element> Transfer::elements() const {
  std::vector<Element> list;
  list.reserve(layout_.size());
  for (const Piece& piece : layout_) {
    list.emplace_back(local.slice(piece.local, piece.size), key.slice(piece.remote, piece.size));
  }
  return list;
}

Future<void> Transfer::start(const Signal& signal) const { return post(peer_, verb_, elements(), signal); }

::testing::AssertionResult Transfer::arrived() const {
  const std::span<const std::byte> bytes = destination();
  std::vector<std::pair<std::size_t, std::size_t>> filled;
  filled.reserve(layout_.size() + 1);
  for (const Piece& piece : layout_) {
    const auto [from, to] =
        verb_ == Verb::put ? std::pair{piece.local, piece.remote} : std::pair{piece.remote, piece.local};
    if (auto right = holds(bytes.subspan(to, piece.size), seed_, from); !right) {
      return right << ", in element " << filled.size();
    }
    filled.emplace_back(to, to + piece.size);
  }
  filled.emplace_back(bytes.size(), bytes.size());
  std::ranges::sort(filled);
  std::size_t gap = 0;
  for (const auto& [begin, end] : filled) {
    if (auto right = untouched(bytes.subspan(gap, begin - gap)); !right) return right << ", in the gap at " << gap;
    gap = end;
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult Transfer::run() const {
  if (auto done = succeeds(start()); !done) return done;
  return arrived();
}

void ListPair::for_each_way(const std::function<void(const Way&)>& body) {
  for (const Way& way : all_ways()) {
    SCOPED_TRACE(way);
    body(way);
    // One failure says enough, and a hang would cost its whole deadline each time.
    if (HasFailure()) return;
  }
}

void ListPair::for_each_setting(const std::function<void()>& body) {
  std::vector<Settings::Entry> choices{{"auto", "auto"}, {"always", "auto"}, {"never", "auto"}};
  if (lane() == "shm") {
    choices.insert(choices.end(), {{"auto", "pull"}, {"auto", "ring"}, {"never", "pull"}, {"never", "ring"}});
  }
  for (const auto& [packing, shm_copy] : choices) {
    SCOPED_TRACE(::testing::Message() << "packing=" << packing << " shm_copy=" << shm_copy);
    connect({{"packing", packing}, {"shm_copy", shm_copy}});
    body();
    if (HasFailure()) return;
  }
}

void ListPair::for_each_setting_and_way(const std::function<void(const Way&)>& body) {
  for_each_setting([&] { for_each_way(body); });
}

}  // namespace weft::test
