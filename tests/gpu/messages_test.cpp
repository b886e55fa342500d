// Tagged and active messages from and into GPU memory.
#include "gpu/support/gpu_pair.hpp"

namespace weft::test {
namespace {

using GpuMessageRoutes = GpuPair;

TEST_P(GpuMessageRoutes, SmallOnesGoEagerlyInEveryPairing) {
  for (const Pairing pairing : main_pairings) {
    for (const std::size_t size : {std::size_t{0}, std::size_t{8}, std::size_t{4099}, gpu_eager_limit}) {
      const std::uint64_t before = bytes_by("eager", "");
      expect_message(*near, *far, pairing, size);
      expect_message(*far, *near, pairing, size);
      // From host memory, the lane's costs decide.
      if (is_on_gpu(pairing.first) && (size <= 12 * KiB || GetParam().transports != "verbs")) {
        ASSERT_EQ(bytes_by("eager", "") - before, 2 * size) << pairing << report();
      }
    }
  }
}

TEST_P(GpuMessageRoutes, LargeOnesAreMappedOrStagedInEveryPairing) {
  for (const Pairing pairing : all_pairings) {
    const std::uint64_t before = bytes_by("rendezvous", route_for(pairing));
    expect_message(*near, *far, pairing, 300 * KiB + 1);
    expect_message(*far, *near, pairing, 300 * KiB + 1);
    ASSERT_GE(bytes_by("rendezvous", route_for(pairing)) - before, 2 * 600 * KiB) << pairing << report();
  }
  expect_message(*near, *far, gpu_to_gpu, gpu_eager_limit + 1);
  if (!has_cuda_ipc()) {
    EXPECT_EQ(bytes_by("", "cuda_ipc"), 0U) << report();
  }
}

// On shm, a wait looks for such an answer by itself.
TEST_P(GpuMessageRoutes, AnAnswerThatIsThereWhenTheWaitBeginsLandsInGpuMemory) {
  const Block target = near->make(Kind::gpu, 8);
  const Slice room = (*here)[target].region();
  for (std::uint64_t seed = 1; seed <= 30; ++seed) {
    Future<Message> answer = here->peer.receive(Tag{2}, room);
    here->worker.progress();
    must(here->peer.send(Tag{1}, {}));
    far->run([seed](Party& party) {
      must(party.peer.receive(Tag{1}, MutableBuffer{}));
      must(party.peer.send(Tag{2}, pattern(8, seed)));
    });
    must(answer);
    ASSERT_TRUE(holds(near->contents(target), seed));
  }
}

WEFT_ON_ROUTES(GpuMessageRoutes, all_routes());

class GpuMessages : public GpuPair {
 protected:
  static constexpr std::size_t bulk = 200 * KiB + 3;
  static constexpr std::array sizes{small_size, bulk};
  static constexpr Tag done{0xd09e};

  Started receive_at_far(Block target) {
    return far->start([=](Party& party) { return party.worker.receive(Tag{1}, party[target].region()); });
  }
  /// GPU and host memory, and small and large, in each order.
  std::vector<Block> mixed_sources() {
    std::vector<Block> sources;
    for (const std::size_t size : {small_size, bulk, std::size_t{8}, gpu_eager_limit}) {
      for (const Kind kind : {Kind::gpu, Kind::heap, Kind::gpu, Kind::gpu, Kind::heap}) {
        sources.push_back(near->make(kind, size + sources.size(), sources.size() + 1));
      }
    }
    return sources;
  }
};

TEST_P(GpuMessages, SeveralMegabytesArriveWhole) {
  for (const Pairing pairing : main_pairings) expect_message(*near, *far, pairing, 5 * MiB + 7);
}

TEST_P(GpuMessages, EachForcedRendezvousProtocolGivesTheSameBytes) {
  for (const std::string protocol : {"direct", "read", "fragments"}) {
    SCOPED_TRACE(protocol);
    connect({{"rendezvous_protocol", protocol}, {"rendezvous_threshold", "1"}});
    for (const Pairing pairing : main_pairings) {
      for (const std::size_t size : {std::size_t{1}, bulk}) expect_message(*near, *far, pairing, size);
    }
    EXPECT_EQ(used(here->peer.metrics(), "rendezvous " + protocol).bytes, main_pairings.size() * (1 + bulk))
        << report();
  }
}

TEST_P(GpuMessages, ASmallOneWaitsForItsReceiveAndLeavesItsSourceFree) {
  const Block source = near->make(Kind::gpu, small_size, 1);
  must(here->peer.send(Tag{1}, (*here)[source].span()));
  near->refill(source, 2);
  settle();
  const Block target = far->make(Kind::gpu, small_size);
  EXPECT_EQ(outcome(receive_at_far(target)).value(), small_size);
  EXPECT_TRUE(holds(far->contents(target), 1));
}

TEST_P(GpuMessages, ASynchronousSendWaitsForItsMatch) {
  for (const std::size_t size : sizes) {
    const Block source = near->make(Kind::gpu, size, size);
    const Block target = far->make(Kind::gpu, size);
    Future<void> send = here->peer.send_sync(Tag{1}, (*here)[source].region());
    settle();
    EXPECT_FALSE(send.ready()) << size;
    EXPECT_EQ(outcome(receive_at_far(target)).value(), size);
    EXPECT_TRUE(succeeds(send));
    EXPECT_TRUE(holds(far->contents(target), size));
  }
}

TEST_P(GpuMessages, AClaimLandsInGpuMemoryAndAnAllocatingReceiveInHostMemory) {
  for (const std::size_t size : sizes) {
    const Block source = far->make(Kind::gpu, size, size);
    const auto send = [=](Party& party) { return party.peer.send(Tag{1}, party[source].span()); };
    const std::array sends{far->start(send), far->start(send)};
    Claim claim = must(here->worker.claim(Tag{1}));
    const Block target = near->make(Kind::gpu, claim.message().size);
    EXPECT_TRUE(holds(must(here->worker.receive(Tag{1})).bytes, size));
    EXPECT_EQ(must(here->worker.receive(std::move(claim), (*here)[target].span())).size, size);
    EXPECT_TRUE(holds(near->contents(target), size));
    for (const Started& started : sends) EXPECT_TRUE(succeeds(outcome(started)));
  }
}

TEST_P(GpuMessages, TruncationFillsTheBufferAndNothingBehindIt) {
  for (const Pairing pairing : main_pairings) {
    for (const auto& [size, room] : {std::pair{small_size, std::size_t{33}}, {bulk, bulk / 2}, {bulk, 0}}) {
      SCOPED_TRACE(::testing::Message{} << size << " bytes into " << room << " between " << pairing);
      const Block source = far->make(pairing.first, size, 1);
      const Block target = near->make(pairing.second, size);
      const Started send = far->start([=](Party& party) { return party.peer.send(Tag{1}, party[source].span()); });
      const Result<Message> result = wait(here->worker.receive(Tag{1}, (*here)[target].span().first(room)));
      EXPECT_TRUE(fails(result, Errc::truncated));
      EXPECT_EQ(result.failure().real_size(), size);
      EXPECT_TRUE(succeeds(outcome(send)));
      EXPECT_TRUE(equal(near->contents(target), image_after(Verb::put, one_block(room), 1, size)));
    }
  }
}

TEST_P(GpuMessages, MatchInTheOrderSentWhateverTheirMemory) {
  const std::vector<Block> sources = mixed_sources();
  std::vector<std::pair<Block, Started>> receives;
  for (const Block& source : sources) {
    const Block target = far->make(receives.size() % 3 == 0 ? Kind::heap : Kind::gpu, source.size);
    receives.emplace_back(target, receive_at_far(target));
  }
  std::vector<Future<void>> sends;
  sends.reserve(sources.size());
  for (const Block& source : sources) sends.push_back(here->peer.send(Tag{1}, (*here)[source].span()));
  EXPECT_TRUE(all_succeed(sends));
  for (std::size_t i = 0; i < receives.size(); ++i) {
    ASSERT_EQ(outcome(receives[i].second).value(), sources[i].size) << "message " << i;
    EXPECT_TRUE(holds(far->contents(receives[i].first), i + 1)) << "message " << i;
  }
}

TEST_P(GpuMessages, AFloodOfSmallOnesOutlastsTheCredit) {
  connect({{"eager_credit", "64k"}});
  constexpr std::size_t count = 400, size = 1000;
  const Block source = near->make(Kind::gpu, count * size, 1);
  const Block target = far->make(Kind::gpu, count * size);
  std::vector<Future<void>> sends(count);
  for (std::size_t i = 0; i < count; ++i)
    sends[i] = here->peer.send(Tag{1}, (*here)[source].span().subspan(i * size, size));
  const Started receives = far->start([=](Party& party) {
    std::vector<Future<Message>> all(count);
    for (std::size_t i = 0; i < count; ++i)
      all[i] = party.worker.receive(Tag{1}, party[target].span().subspan(i * size, size));
    return when_all(std::move(all)).then([](const std::vector<Message>&) {});
  });
  EXPECT_TRUE(all_succeed(sends));
  EXPECT_TRUE(succeeds(outcome(receives)));
  EXPECT_TRUE(holds(far->contents(target), 1));
}

TEST_P(GpuMessages, AFlushAndACloseWaitForOneThatIsStillLeavingTheGpu) {
  const Block source = near->make(Kind::gpu, small_size, 1);
  here->peer.send(Tag{1}, (*here)[source].span());
  must(here->peer.flush());
  EXPECT_TRUE(far->run([](Party& party) { return must(party.worker.probe(Tag{1})).has_value(); }));
  here->peer.send(Tag{1}, (*here)[source].span());
  must(here->peer.close());
  for (int i = 0; i < 2; ++i) {
    const Block target = far->make(Kind::gpu, small_size);
    EXPECT_TRUE(succeeds(outcome(receive_at_far(target))));
    EXPECT_TRUE(holds(far->contents(target), 1));
  }
}

TEST_P(GpuMessages, AnActiveHandlerGetsHostBytesInTheOrderSent) {
  const std::vector<Block> sources = mixed_sources();
  far->run([](Party& party) {
    party.worker.on_active_message(1, [next = std::uint64_t{1}](const ActiveMessage& message) mutable {
      const bool is_right = holds(message.header, next) && holds(message.payload, next);
      ++next;
      message.source.send(Tag{is_right ? message.payload.size() : 0}, {});
    });
  });
  std::vector<Future<void>> sends(sources.size());
  for (std::size_t i = 0; i < sources.size(); ++i) {
    sends[i] = here->peer.send_active(1, pattern(24, i + 1), (*here)[sources[i]].span());
  }
  for (const Block& source : sources) {
    EXPECT_EQ(must(here->worker.receive(Match::any())).tag.value, source.size) << "0 is for wrong bytes";
  }
  EXPECT_TRUE(all_succeed(sends));
}

TEST_P(GpuMessages, AnActiveHeaderHandlerLandsThePayloadInGpuMemory) {
  for (const Kind kind : {Kind::gpu, Kind::heap}) {
    for (const std::size_t size : sizes) {
      const Block source = near->make(kind, size, size);
      const Block target = far->make(Kind::gpu, size);
      far->run([=](Party& party) {
        party.worker.on_active_header(1,
                                      [&party, room = party[target].span()](std::span<const std::byte>, Claim claim) {
                                        party.worker.receive(std::move(claim), room).then([](const Message& got) {
                                          return got.source.send(done, {});
                                        });
                                      });
      });
      EXPECT_TRUE(succeeds(here->peer.send_active(1, pattern(24, 1), (*here)[source].span())));
      must(here->worker.receive(done));
      EXPECT_TRUE(holds(far->contents(target), size)) << size << " bytes of " << kind;
    }
  }
}

WEFT_ON_ROUTES(GpuMessages, main_routes());

}  // namespace
}  // namespace weft::test
