// Connecting the two ends, and the steps and checks that the suites share.
#include "gpu/support/gpu_pair.hpp"

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "engine/gpu/gpus.hpp"

namespace weft::test {
namespace {

std::vector<Route> routes_where(const std::function<bool(const Route&)>& is_wanted) {
  std::vector<Route> routes = main_routes();
  std::erase_if(routes, std::not_fn(is_wanted));
  return routes;
}

std::size_t guarded_extent(const Layout& layout, std::size_t Piece::* side) {
  std::size_t end = 0;
  for (const Piece& piece : layout) end = std::max(end, piece.*side + piece.size);
  return end + 64;
}

void require_healthy(End& end) {
  end.run([](Party&) {
    if (why_no_gpu().empty()) require_healthy_gpu();
  });
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Route& route) {
  std::string lanes = route.transports;
  std::ranges::replace(lanes, ',', '_');
  return stream << Link{lanes, route.mode} << (route.place == Place::same_process ? "_together" : "_apart");
}

std::ostream& operator<<(std::ostream& stream, Pairing pairing) {
  return stream << pairing.first << " and " << pairing.second;
}

std::vector<Route> main_routes() {
  constexpr Mode driven = Mode::inline_progress, threaded = Mode::threaded;
  constexpr Place together = Place::same_process, apart = Place::other_process;
  std::vector<Route> routes{{"shm,cuda_ipc", driven, together},
                            {"shm,cuda_ipc", threaded, apart},
                            {"shm", threaded, together},
                            {"shm", driven, apart},
                            {"tcp", driven, together},
                            {"tcp", threaded, apart},
                            {"tcp,cuda_ipc", threaded, together},
                            {"tcp,cuda_ipc", driven, apart}};
  if (with_verbs) routes.push_back({"verbs", driven, together});
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (with_verbs && std::getenv("SIMULATED_CUDA_RDMA") != nullptr) routes.push_back({"verbs", threaded, apart});
  return routes;
}

std::vector<Route> all_routes() {
  std::vector<Route> routes = main_routes();
  for (Route route : main_routes()) {
    route.mode = route.mode == Mode::threaded ? Mode::inline_progress : Mode::threaded;
    routes.push_back(route);
  }
  return routes;
}

std::vector<Route> routes_to(Place place) {
  return routes_where([=](const Route& route) { return route.place == place; });
}

std::vector<Route> mapping_routes() {
  return routes_where([](const Route& route) { return route.transports.ends_with("cuda_ipc"); });
}

void GpuPair::SetUp() {
  if (!why_no_gpu().empty()) GTEST_SKIP() << why_no_gpu();
  // That case has failed, and hundreds more would only bury it.
  if (!attempt(require_healthy_gpu)) GTEST_SKIP() << "an earlier case has poisoned the CUDA context";
  connect();
}

void GpuPair::TearDown() {
  for (End* end : {near.get(), far.get()}) {
    if (end == nullptr || !end->is_alive()) continue;
    end->resume();
    require_healthy(*end);
  }
}

void GpuPair::connect(Settings settings) {
  near.reset();
  far.reset();
  settings.set("transports", GetParam().transports);
  far = std::make_unique<End>(GetParam().place, settings, GetParam().mode);
  near = std::make_unique<End>(Place::same_process, settings, GetParam().mode);
  here = &near->party();
  const Started accepted = far->start([](Party& party) {
    party.listener = party.worker.listen();
    return party.listener.accept().then([&party](const Endpoint& peer) { party.peer = peer; });
  });
  here->peer = must(here->worker.connect(far->run([](Party& party) { return party.listener.address(); })));
  outcome(accepted).value();
}

bool GpuPair::has_gpu_direct() { return GetParam().transports == "verbs" && detail::Gpus::get()->allows_rdma(0); }

std::string GpuPair::route_for(Pairing pairing, std::size_t size) {
  const auto [mine, theirs] = pairing;
  // The simulated driver exports no dma-buf across the granules of virtual memory.
  const auto has_granules = [](Kind kind) { return kind == Kind::virtual_shared || kind == Kind::virtual_private; };
  if (has_gpu_direct()) return is_simulated() && (has_granules(mine) || has_granules(theirs)) ? "staged" : "verbs";
  const bool is_between_gpus = is_on_gpu(mine) && is_on_gpu(theirs);
  const auto is_pageable = [](Kind kind) { return kind == Kind::heap || kind == Kind::managed; };
  if (!has_cuda_ipc() || is_pageable(mine) || is_pageable(theirs) || (!is_between_gpus && size < 64 * KiB))
    return "staged";
  const bool can_map = theirs == Kind::allocated || (is_apart() ? is_exportable(theirs) : is_on_gpu(theirs));
  return can_map && mine != Kind::allocated ? "cuda_ipc" : "cuda_ipc peer copies";
}

void GpuPair::for_each_way(std::span<const Pairing> pairings, const std::function<void(Verb, Pairing)>& body) {
  for (const Verb verb : all_verbs) {
    for (const Pairing pairing : pairings) {
      SCOPED_TRACE(::testing::Message{} << name_of(verb) << " between " << pairing);
      body(verb, pairing);
      if (HasFailure()) return;
    }
  }
}

bool GpuPair::is_ready(Started operation) {
  return operation.end->run([index = operation.index](Party& party) { return party.started[index].wait_for(100us); });
}

Result<std::uint64_t> GpuPair::outcome(Started operation) {
  if (!eventually([&] { return is_ready(operation); })) return report_hang(patience);
  catch_up(here->worker);  // Shows ThreadSanitizer an order that may have run through another process.
  return attempt([&] {
    return operation.end->run([index = operation.index](Party& party) { return party.started[index].get(); });
  });
}

bool GpuPair::eventually(const std::function<bool()>& condition) {
  for (const auto deadline = std::chrono::steady_clock::now() + patience; !condition(); advance(1)) {
    if (std::chrono::steady_clock::now() > deadline) return false;
  }
  return true;
}

void GpuPair::advance(int steps) {
  for (int step = 0; step < steps; ++step) {
    bool has_worked = here->worker.progress();
    if (!is_apart() && far->party().worker.progress()) has_worked = true;
    if (!has_worked) std::this_thread::sleep_for(10us);
  }
}

void GpuPair::settle() {
  must(here->peer.flush());
  // An atomic on memory that cannot be mapped always needs the peer's worker.
  const RemoteRegion word = import(far->make(Kind::heap, 8));
  for (int trip = 0; trip < 2; ++trip) {
    must(here->peer.fetch_add(word, 1));
    require_healthy(*near);
    require_healthy(*far);
  }
}

Move GpuPair::prepare(Verb verb, Pairing pairing, Layout layout, int near_gpu, int far_gpu) {
  const std::uint64_t seed = ++last_seed_;
  const bool is_put = verb == Verb::put;
  const Block local = near->make(pairing.first, guarded_extent(layout, &Piece::local), is_put ? seed : 0, near_gpu);
  const Block remote = far->make(pairing.second, guarded_extent(layout, &Piece::remote), is_put ? 0 : seed, far_gpu);
  return {verb, std::move(layout), seed, local, remote, import(remote)};
}

Future<void> GpuPair::start(const Move& move, const Signal& signal) {
  const Region& local = (*here)[move.local].region();
  std::vector<Element> list;
  list.reserve(move.layout.size());
  for (const Piece& piece : move.layout) {
    list.emplace_back(local.slice(piece.local, piece.size), move.key.slice(piece.remote, piece.size));
  }
  return post(here->peer, move.verb, list, signal);
}

Bytes GpuPair::destination(const Move& move) {
  return move.verb == Verb::put ? far->contents(move.remote) : near->contents(move.local);
}

Bytes GpuPair::image(const Move& move) {
  return image_after(move.verb, move.layout, move.seed, (move.verb == Verb::put ? move.remote : move.local).size);
}

void GpuPair::expect_arrival(const Move& move, const std::function<Future<void>()>& post, std::string route) {
  // A card would take a request for each tiny element.
  if (route.empty() && has_gpu_direct() && move.layout.size() > 1000 &&
      total_size(move.layout) < 100 * move.layout.size())
    route = "staged";
  if (route.empty()) route = route_for({move.local.kind, move.remote.kind}, total_size(move.layout));
  const auto counted = [&] { return used(here->peer.metrics(), name_of(move.verb), route).bytes; };
  const std::uint64_t before = counted();
  ASSERT_TRUE(succeeds(post ? post() : start(move))) << report();
  EXPECT_TRUE(arrived(move)) << report();
  EXPECT_EQ(counted() - before, total_size(move.layout)) << "bytes by " << route << '\n' << report();
}

void GpuPair::expect_message(End& from, End& to, Pairing pairing, std::size_t size) {
  SCOPED_TRACE(::testing::Message{} << "a message of " << size << " bytes between " << pairing
                                    << (&from == near.get() ? ", outward" : ", inward"));
  const std::uint64_t seed = ++last_seed_;
  const Block source = from.make(pairing.first, size + 1, seed);
  const Block target = to.make(pairing.second, size + 64);
  const Started receive = to.start(
      [=](Party& party) { return party.worker.receive(Tag{seed}, party[target].span().subspan(3, size + 2)); });
  const Started send =
      from.start([=](Party& party) { return party.peer.send(Tag{seed}, party[source].span().subspan(1)); });
  ASSERT_TRUE(succeeds(outcome(send))) << report();
  const Result<std::uint64_t> received = outcome(receive);
  ASSERT_TRUE(succeeds(received)) << report();
  EXPECT_EQ(*received, size);
  EXPECT_TRUE(equal(to.contents(target), image_after(Verb::put, {{1, 3, size}}, seed, target.size))) << report();
  from.discard(source);
  to.discard(target);
}

void GpuPair::expect_still_working() {
  require_healthy_gpu();
  for (const Verb verb : all_verbs) {
    const Move move = prepare(verb, gpu_to_gpu, scattered(3, {1000}));
    ASSERT_TRUE(succeeds(start(move)));
    EXPECT_TRUE(arrived(move));
  }
}

std::uint64_t GpuPair::bytes_by(std::string_view protocol, std::string_view route) {
  std::array<std::array<char, 32>, 2> names{};
  protocol.copy(names[0].data(), names[0].size() - 1);
  route.copy(names[1].data(), names[1].size() - 1);
  const auto count = [names](Party& party) {
    return used(party.peer.metrics(), names[0].data(), names[1].data()).bytes;
  };
  return near->run(count) + far->run(count);
}

std::string GpuPair::report() {
  const auto text = [](Party& party) { return describe(party.peer.metrics()) + party.peer.explain(); };
  return "\nnear end:\n" + near->run(text) + "\nfar end:\n" + far->run(text);
}

}  // namespace weft::test
