// A peer that has no CUDA driver at all works with GPU memory here.
#include "gpu/support/gpu_pair.hpp"

namespace weft::test {
namespace {

using PeerWithoutDriver = GpuPair;

TEST_P(PeerWithoutDriver, ReadsWritesAndCountsInGpuMemory) {
  ASSERT_TRUE(far->run([](Party&) { return find_in_driver("cuInit") == nullptr; }));
  constexpr std::size_t size = 300'001;
  const Block pages = near->make(Kind::gpu, size, 1), counter = near->make(Kind::gpu, 8);
  const Key key = near->key(pages), counter_key = near->key(counter);
  catch_up(here->worker);
  const Block buffer = far->make(Kind::heap, size);

  outcome(far->start([=](Party& party) {
    return party.peer.read(party[buffer].span(), party.context.import_key(key));
  })).value();
  EXPECT_TRUE(holds(far->contents(buffer), 1));
  far->refill(buffer, 2);
  const Started put = far->start([=](Party& party) {
    return party.peer.put(party[buffer].span(), party.context.import_key(key),
                          Signal::add(party.context.import_key(counter_key)));
  });
  EXPECT_EQ(must(here->worker.wait_counter((*here)[counter].region(), 1)), 1U);
  EXPECT_TRUE(holds(near->contents(pages), 2));
  EXPECT_TRUE(succeeds(outcome(put)));
  EXPECT_EQ(outcome(far->start([=](Party& party) {
              return party.peer.swap(party.context.import_key(counter_key), 9);
            })).value(),
            1U);
  EXPECT_EQ(near->word(counter), 9U);
}

TEST_P(PeerWithoutDriver, ExchangesMessagesAndIsATarget) {
  for (const std::size_t size : small_and_large) {
    expect_message(*near, *far, {Kind::gpu, Kind::heap}, size);
    expect_message(*far, *near, {Kind::allocated, Kind::gpu}, size);
  }
  for_each_way(std::array{Pairing{Kind::gpu, Kind::heap}, Pairing{Kind::gpu, Kind::allocated}},
               [&](Verb verb, Pairing pairing) { expect_arrival(prepare(verb, pairing, scattered(10, {5, 9000}))); });
}

TEST_P(PeerWithoutDriver, SaysWhyItHasNoGpuLane) {
  const std::string why = far->run([](Party& party) {
    std::string details;
    for (const TransportInfo& lane : party.context.transports()) {
      if (lane.name == "cuda_ipc" && !lane.usable) details = ::testing::PrintToString(lane.details);
    }
    return details;
  });
  EXPECT_THAT(why, ::testing::ContainsRegex("libcuda|driver"));
  EXPECT_TRUE(fails(outcome(far->start([](Party& party) { return after(party.worker, nullptr); })),
                    {Errc::gpu_failure, Errc::invalid_argument}));
}

WEFT_ON_ROUTES(PeerWithoutDriver,
               (std::vector<Route>{{"shm,cuda_ipc", Mode::threaded, Place::process_without_driver},
                                   {"tcp,cuda_ipc", Mode::inline_progress, Place::process_without_driver}}));

}  // namespace
}  // namespace weft::test
