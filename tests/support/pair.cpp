// Connecting, driving and inspecting the sides of a test.
#include "support/pair.hpp"

#include <algorithm>
#include <sstream>
#include <thread>

namespace weft::test {

std::ostream& operator<<(std::ostream& stream, const Link& link) {
  return stream << link.lane << (link.mode == Mode::threaded ? "_threaded" : "_inline");
}

std::ostream& operator<<(std::ostream& stream, Memory kind) {
  return stream << (kind == Memory::allocated ? "allocated memory" : "heap memory");
}

std::vector<Link> links(Mode mode) {
  std::vector<Link> all;
  for (const std::string& lane : all_lanes()) all.push_back({lane, mode});
  return all;
}

std::vector<Link> links(const std::string& lane) { return {{lane, Mode::inline_progress}, {lane, Mode::threaded}}; }

std::vector<Link> all_links() {
  std::vector<Link> all = links(Mode::inline_progress);
  for (const Link& link : links(Mode::threaded)) all.push_back(link);
  return all;
}

std::string link_name(const ::testing::TestParamInfo<Link>& info) { return ::testing::PrintToString(info.param); }

Region Side::memory(Memory kind, std::size_t size, Access access) {
  if (kind == Memory::allocated) return context.allocate(size, access);
  return context.register_memory(heap_.emplace_back(size), access);
}

Region Side::filled(Memory kind, std::size_t size, std::uint64_t seed, Access access) {
  Region region = memory(kind, size, access);
  fill(region.bytes(), seed);
  return region;
}

Settings Pair::on_lane(const Settings& extra) {
  Settings settings{{"transports", lane()}};
  for (const auto& [name, value] : extra.entries()) settings.set(name, value);
  return settings;
}

void Pair::connect(const Settings& for_a, const Settings& for_b) {
  guests_.clear();
  listener = {};
  a = std::make_unique<Side>(on_lane(for_a), mode());
  b = std::make_unique<Side>(on_lane(for_b), mode());
  listener = b->worker.listen();
  a->peer = must(a->worker.connect(listener.address()));
  b->peer = must(listener.accept());
  if (with_verbs && lane() == "verbs") await_rails();
}

// A connection is ready with its first rail, and most cases would be over before the next one is up.
void Pair::await_rails() const {
  const auto are_up = [](const Side& side) { return std::ranges::all_of(side.peer.metrics().paths, &PathMetrics::up); };
  EXPECT_TRUE(eventually([&] { return are_up(*a) && are_up(*b); })) << describe(a->peer.metrics());
}

Guest& Pair::add_peer(const Settings& settings) {
  Guest& guest = guests_.emplace_back(on_lane(settings), mode());
  guest.peer = must(guest.worker.connect(listener.address()));
  guest.at_b = must(listener.accept());
  return guest;
}

bool Pair::eventually(const std::function<bool()>& condition) const {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    bool worked = a && a->worker.progress();
    if (b && b->worker.progress()) worked = true;
    for (const Guest& guest : guests_) worked |= guest.worker.progress();
    // Leaves the cores to threaded workers.
    if (!worked) std::this_thread::sleep_for(50us);
  }
  return true;
}

void Pair::settle() const {
  // A flush may have nothing to wait for. An atomic on memory that cannot be mapped always needs the peer's worker.
  for (const auto& [from, to] : {std::pair{a.get(), b.get()}, {b.get(), a.get()}, {a.get(), b.get()}}) {
    std::array<std::uint64_t, 1> word{};
    const Region region = to->context.register_memory(word);
    must(from->peer.fetch_add(from->import(region), 1));
  }
}

void Pair::advance(int steps) const {
  if (mode() == Mode::threaded) return std::this_thread::sleep_for(steps * 20us);
  for (int step = 0; step < steps; ++step) {
    a->worker.progress();
    b->worker.progress();
  }
}

ProtocolMetrics used(const Metrics& metrics, std::string_view protocol, std::string_view route) {
  ProtocolMetrics sum{std::string{protocol}, std::string{route}};
  for (const ProtocolMetrics& row : metrics.protocols) {
    if (!row.protocol.starts_with(protocol) || !row.route.starts_with(route)) continue;
    sum.operations += row.operations;
    sum.bytes += row.bytes;
  }
  return sum;
}

std::size_t paths_used(const Metrics& metrics) {
  return std::ranges::count_if(metrics.paths, [](const PathMetrics& path) { return path.chunks > 0; });
}

std::string describe(const Metrics& metrics) {
  std::ostringstream text;
  for (const ProtocolMetrics& row : metrics.protocols) {
    text << row.protocol << " by \"" << row.route << "\": " << row.operations << " operations, " << row.bytes
         << " bytes\n";
  }
  for (const PathMetrics& path : metrics.paths) {
    text << path.lane << ' ' << path.name << (path.up ? "" : " (down)") << ": " << path.chunks << " chunks, "
         << path.bytes << " bytes\n";
  }
  return text.str();
}

}  // namespace weft::test
