// Connections that end while GPU operations are in flight.
#include "gpu/support/gpu_pair.hpp"

namespace weft::test {
namespace {

class GpuEndings : public GpuPair {
 protected:
  static constexpr std::size_t bulk = 400 * KiB;

  /// A put, a read, an atomic, and a small and a large message each way.
  void start_everything() {
    moves = {prepare(Verb::put, gpu_to_gpu, scattered(8, {50 * KiB})),
             prepare(Verb::read, gpu_to_gpu, scattered(8, {50 * KiB}))};
    const RemoteRegion words = import(far->make(Kind::gpu, 16));
    const Block source = near->make(Kind::gpu, bulk, 1), far_source = far->make(Kind::gpu, bulk, 2);
    inbox = near->make(Kind::gpu, small_size + bulk);
    const Block far_inbox = far->make(Kind::gpu, inbox.size);

    const auto exchange = [](Party& party, Block from, Block into) {
      const std::span<std::byte> out = party[from].span(), in = party[into].span();
      const auto ignore = [](const Message&) {};
      std::vector<Future<void>> parts;
      parts.push_back(party.peer.receive(Tag{1}, in.first(small_size)).then(ignore));
      parts.push_back(party.peer.receive(Tag{2}, in.last(bulk)).then(ignore));
      parts.push_back(party.peer.send(Tag{1}, out.first(small_size)));
      parts.push_back(party.peer.send(Tag{2}, out));
      return parts;
    };
    far_part = far->start([=](Party& party) { return when_all(exchange(party, far_source, far_inbox)); });
    operations = exchange(*here, source, inbox);
    operations.push_back(start(moves[0], Signal::add(words.slice(0, 8))));
    operations.push_back(start(moves[1]));
    operations.push_back(here->peer.fetch_add(words.slice(8, 8), 1).then([](std::uint64_t) {}));
  }

  /// Each operation ends, and then nothing more is written for it.
  void expect_all_to_end(std::initializer_list<Errc> allowed) {
    for (std::size_t i = 0; i < operations.size(); ++i) {
      const Result<void> result = wait(operations[i]);
      EXPECT_TRUE(result || fails(result, allowed)) << "operation " << i << ": " << result.message();
    }
    for (const Block block : {inbox, moves[1].local}) near->refill(block, 0);
    if (far->is_alive()) {
      const Result<std::uint64_t> result = outcome(far_part);
      EXPECT_TRUE(result || fails(result, allowed)) << result.message();
    }
    advance(8);
    require_healthy_gpu();
    for (const Block block : {inbox, moves[1].local}) EXPECT_TRUE(untouched(near->contents(block)));
  }

  void expect_ending(const std::function<void()>& end_it) {
    for (const int steps : {0, 2, 8}) {
      SCOPED_TRACE(::testing::Message{} << "after " << steps << " steps");
      start_everything();
      advance(steps);
      end_it();
      expect_all_to_end({Errc::closed, Errc::peer_lost});
      connect();
    }
    expect_still_working();
  }

  std::vector<Move> moves;
  Block inbox;
  Started far_part{};
  std::vector<Future<void>> operations;
};

TEST_P(GpuEndings, DestroyingTheWorkerEndsItsOperations) {
  expect_ending([&] { here->destroy_worker(); });
}

TEST_P(GpuEndings, DestroyingThePeersWorkerEndsThemToo) {
  expect_ending([&] { far->run([](Party& party) { party.destroy_worker(); }); });
}

TEST_P(GpuEndings, CuttingTheConnectionEndsThem) {
  expect_ending([&] { here->peer.close().cancel(); });
}

TEST_P(GpuEndings, DroppingTheEndpointLetsPutsAndReadsFinish) {
  const Move put = prepare(Verb::put, gpu_to_gpu, scattered(8, {50 * KiB}));
  const Move read = prepare(Verb::read, gpu_to_gpu, scattered(8, {50 * KiB}));
  std::array transfers{start(put), start(read)};
  here->peer = {};
  for (Future<void>& transfer : transfers) EXPECT_TRUE(succeeds(transfer));
  EXPECT_TRUE(arrived(put));
  EXPECT_TRUE(arrived(read));
  EXPECT_TRUE(succeeds(outcome(far->start([](Party& party) { return party.peer.closed(); }))));
}

WEFT_ON_ROUTES(GpuEndings, main_routes());

using GpuPeerDeath = GpuEndings;

TEST_P(GpuPeerDeath, FailsWhatIsInFlightAndFreesTheMemoryThatThePeerHadMapped) {
  const Move mapped = prepare(Verb::put, gpu_to_gpu, scattered(32, {64 * KiB}));
  must(start(mapped));
  const Block pages = near->make(Kind::gpu, bulk), far_pages = far->make(Kind::gpu, bulk, 1);
  Grant grant = (*here)[pages].region().grant();
  catch_up(here->worker);
  const auto write = [=, key = grant.key()](Party& party) {
    return party.peer.put(party[far_pages].span(), party.context.import_key(key), {}, Completion::visible_at_target);
  };
  outcome(far->start(write)).value();

  start_everything();
  for (int i = 0; i < 8; ++i) operations.push_back(start(mapped));
  Future<void> unmatched = here->peer.send(Tag{3}, (*here)[mapped.local].span());
  for (int i = 0; i < 8; ++i) far->start(write);
  far->kill();

  EXPECT_TRUE(fails(unmatched, Errc::peer_lost));
  expect_all_to_end({Errc::peer_lost});
  EXPECT_TRUE(fails(start(mapped), Errc::peer_lost));
  EXPECT_TRUE(succeeds(grant.revoke()));
  connect();
  expect_still_working();
}

WEFT_ON_ROUTES(GpuPeerDeath, routes_to(Place::other_process));

}  // namespace
}  // namespace weft::test
