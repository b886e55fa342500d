// Turning the lanes' costs into a cost line for each protocol.
#include "actors/selection/route_selector.hpp"

#include <cmath>

#include "engine/support/fork.hpp"
#include "engine/support/text.hpp"

namespace weft::detail {
namespace {

/// The time to open and close a window, and to keep a rendezvous's state at both ends.
constexpr double rendezvous_overhead_ns = 400;
/// Up to here, copying a GPU's message out and in again takes 20 us. Kernels of two processes take 140 us to change
/// places on one GPU, so a mapped copy has nothing to offer. The cost lines know nothing of that.
constexpr std::uint64_t most_eager_from_gpu = 32 * kib;
constexpr std::uint64_t least_fetched_in_frames = 32 * kib;
constexpr std::array all_kinds{MemoryKind::heap, MemoryKind::shared, MemoryKind::cuda};

}  // namespace

std::vector<SizeRange> lowest_lines(std::span<const Cost> lines, std::uint64_t from) {
  constexpr double largest = 1e18;
  std::vector<SizeRange> ranges;
  for (auto size = static_cast<double>(from); size < largest && !lines.empty();) {
    std::size_t best = 0;
    for (std::size_t line = 1; line < lines.size(); ++line) {
      if (lines[line].at(size) < lines[best].at(size)) best = line;
    }
    if (ranges.empty() || ranges.back().line != best) ranges.push_back({static_cast<std::uint64_t>(size), best});
    double next = largest;
    for (const Cost& other : lines) {
      const double gain_per_byte = lines[best].ns_per_byte - other.ns_per_byte;
      if (gain_per_byte <= 0) continue;
      const double crossing = std::floor((other.at(0) - lines[best].at(0)) / gain_per_byte) + 1;
      next = std::min(next, std::max({crossing, size + 1, std::nextafter(size, largest)}));
    }
    size = next;
  }
  return ranges;
}

RouteSelector::RouteSelector(std::span<const Capabilities* const> lanes, const Config& config)
    : forced_(config.rendezvous_protocol), packing_(config.packing) {
  const Capabilities& messages = *lanes.front();
  least_bare_window_ = messages.least_bare_window;
  eager_ = {Protocol::eager, messages.frame_route, messages.frame_cost.plus(messages.latency_ns)};
  eager_.cost.ns_per_byte += messages.cold_ns_per_byte;
  announcement_ns_ = messages.latency_ns + 2 * messages.frame_cost.fixed_ns + rendezvous_overhead_ns;
  announcement_ns_ += static_cast<double>(messages.round_trip_ns);
  const auto tables = std::make_shared<Tables>();
  tables_ = tables;
  for (const MemoryKind local : all_kinds) {
    for (const MemoryKind remote : all_kinds) {
      for (const Direction direction : {Direction::write, Direction::read})
        add_choices(*tables, lanes, direction, local, remote);
    }
  }
  for (const MemoryKind source : all_kinds) {
    for (const MemoryKind destination : all_kinds) add_rendezvous(*tables, messages, source, destination);
  }
  tables_ = share(tables);

  const std::uint64_t too_large = messages.max_eager + 1;
  for (const MemoryKind source : all_kinds) {
    eager_below_[index(source)] = std::min(config.rendezvous_threshold.value_or(break_even(source)), too_large);
  }
  always_eager_below_ = std::min(eager_below(MemoryKind::heap), eager_below(MemoryKind::shared));
  threshold_reason_ = concat(config.rendezvous_threshold ? "WEFT_RENDEZVOUS_THRESHOLD" : "where the cost lines cross",
                             ", and a frame holds at most ", size_text(messages.max_eager));
}

std::shared_ptr<const RouteSelector::Tables> RouteSelector::share(std::shared_ptr<const Tables> made) {
  static constinit ProcessMutex mutex;
  auto& known = made_once([] { return std::array<std::weak_ptr<const Tables>, 32>{}; });
  const std::scoped_lock lock{mutex};
  for (const auto& each : known) {
    if (std::shared_ptr<const Tables> other = each.lock(); other && *other == *made) return other;
  }
  *std::ranges::min_element(known, {}, [](const auto& each) { return each.use_count(); }) = made;
  return made;
}

void RouteSelector::add_choices(Tables& tables, std::span<const Capabilities* const> lanes, Direction direction,
                                MemoryKind local, MemoryKind remote) {
  const Capabilities& messages = *lanes.front();
  std::vector<RouteChoice>& choices = tables.choices[index(direction)][index(local)][index(remote)];
  const Cost round_trip = messages.frame_cost.plus(2 * messages.latency_ns);
  choices.push_back({{messages.frame_route, direction, 0, host_memory, host_memory, round_trip}, 0, true});
  for (std::size_t lane = 0; lane < lanes.size(); ++lane) {
    for (const Route& route : lanes[lane]->routes) {
      if (route.direction != direction || !route.local.has(local) || !route.remote.has(remote)) continue;
      if (route.is_last_resort) {
        choices.front() = {route, lane, false};
      } else if (route.is_conditional) {
        tables.conditional_choices[index(direction)][index(local)][index(remote)].push_back({route, lane, false});
      } else {
        choices.push_back({route, lane, false});
      }
    }
  }
}

void RouteSelector::add_rendezvous(Tables& tables, const Capabilities& messages, MemoryKind source,
                                   MemoryKind destination) const {
  std::vector<ProtocolChoice>& found = tables.rendezvous[index(source)][index(destination)];
  const auto add = [&](Protocol protocol, std::span<const RouteChoice> candidates, double more_ns) {
    for (const RouteChoice& choice : candidates)
      found.push_back({protocol, choice.route.name, choice.route.cost.plus(more_ns)});
  };
  // The sender's routes are taken to mirror this side's. If it writes, `ClearToSend` and `Sent` add two trips.
  const double two_frames_ns = 2 * (messages.latency_ns + messages.frame_cost.fixed_ns);
  const auto writes = choices(Direction::write, source, destination, Limit::to_routes);
  const auto reads = choices(Direction::read, destination, source, Limit::to_routes);
  const bool is_free = forced_ == RendezvousChoice::automatic;
  const bool can_send = messages.has_direct_send && !writes.front().is_packed;
  if (forced_ == RendezvousChoice::direct ? messages.has_direct_send : is_free && can_send)
    add(Protocol::direct, writes, two_frames_ns);
  if (forced_ == RendezvousChoice::read || (is_free && !reads.front().is_packed)) add(Protocol::fetch, reads, 0);
  // Frames are as fast for a fetch as for fragments. A large fetch gets the edge, since it can try the route too.
  if (is_free && std::ranges::all_of(reads, [](const RouteChoice& read) { return read.route.may_be_left(); })) {
    const Route& frames = choices(Direction::read, destination, source, Limit::to_frames).front().route;
    const Cost cost =
        frames.cost.plus(two_frames_ns).widened(0.9999 * frames.cost.ns_per_byte, least_fetched_in_frames);
    found.push_back({Protocol::fetch, frames.name, cost});
  }
  const bool is_route_forced = writes.front().route.is_forced || reads.front().route.is_forced;
  if (found.empty() || (is_free && !is_route_forced)) {
    add(Protocol::fragments, choices(Direction::write, source, destination, Limit::to_frames), two_frames_ns);
  }
}

/// The sender does not know the receiver's memory, and takes it to be like its own.
std::uint64_t RouteSelector::break_even(MemoryKind source) const {
  if (source == MemoryKind::cuda) return most_eager_from_gpu + 1;
  std::vector<Cost> lines{eager_.cost};
  for (const ProtocolChoice& choice : tables_->rendezvous[index(source)][index(source)])
    lines.push_back(choice.cost.plus(announcement_ns_));
  const std::vector<SizeRange> ranges = lowest_lines(lines);
  return ranges.size() > 1 ? ranges[1].from : ~std::uint64_t{0};
}

std::span<const RouteChoice> RouteSelector::choices(Direction direction, MemoryKind local, MemoryKind remote,
                                                    Limit limit) const noexcept {
  const std::span<const RouteChoice> all = tables_->choices[index(direction)][index(local)][index(remote)];
  const bool as_set = limit == Limit::as_set;
  if (all.size() == 1 || limit == Limit::to_frames || (as_set && packing_ == PackingChoice::always))
    return all.first(1);
  if (all.back().route.is_forced) return all.last(1);
  return as_set && packing_ == PackingChoice::automatic ? all : all.subspan(1);
}

const RouteChoice& RouteSelector::choose(Direction direction, MemoryKind local, MemoryKind remote, std::uint64_t bytes,
                                         std::size_t segments, Limit limit) const noexcept {
  const auto cost = [&](const RouteChoice& choice) {
    return choice.route.cost.at(static_cast<double>(bytes), static_cast<double>(segments));
  };
  return *std::ranges::min_element(choices(direction, local, remote, limit), {}, cost);
}

Protocol RouteSelector::choose_rendezvous(MemoryKind source, MemoryKind destination, std::uint64_t bytes,
                                          bool can_fetch, bool is_unregistered) const noexcept {
  const ProtocolChoice* best = nullptr;
  const auto size = static_cast<double>(bytes);
  for (const ProtocolChoice& choice : tables_->rendezvous[index(source)][index(destination)]) {
    if (choice.protocol == Protocol::fetch && !can_fetch) continue;
    if (choice.protocol == Protocol::direct && is_better_copied(bytes, is_unregistered)) continue;
    if (best == nullptr || choice.cost.at(size) < best->cost.at(size)) best = &choice;
  }
  return best != nullptr ? best->protocol : Protocol::fragments;
}

}  // namespace weft::detail
