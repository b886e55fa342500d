// A peer is stopped between its check of a key and its launch.
#include "device/cuda/device.hpp"
#include "gpu/support/gpu_pair.hpp"

#include <csignal>
#include <fstream>

namespace weft::test {
namespace {

/// On a real driver, by replacing the entry in Weft's table of its functions.
void stop_before_next_launch() {
  static auto& entry = const_cast<detail::cuda::Driver&>(detail::cuda::driver()).cuLaunchKernel;
  static const auto real = entry;
  entry = [](auto... arguments) {
    entry = real;
    std::raise(SIGSTOP);
    return real(arguments...);
  };
}

class GpuStoppedPeer : public GpuPair {
 protected:
  static constexpr std::size_t size = 2 * MiB;

  void TearDown() override {
    if (!IsSkipped()) far->resume();
    GpuPair::TearDown();
  }

  void connect_to_a_new_process() {
    near.reset();
    far.reset();
    End::end_spare_process();
    connect();
  }
  Block registered_at_far_end(Kind kind, std::uint64_t seed = 0) {
    const Block block = far->make(kind, size, seed);
    far->key(block);
    return block;
  }
  void stop_far_end_at_its_next_copy() {
    far->run([](Party&) { is_simulated() ? stop_before_next_copy() : stop_before_next_launch(); });
  }
  [[nodiscard]] bool far_end_stops() {
    return eventually([&] {
      std::string number, name, state;
      std::ifstream{"/proc/" + std::to_string(far->pid()) + "/stat"} >> number >> name >> state;
      return state == "T";
    });
  }
  /// The far end does it once, which maps the memory, and is stopped when it does it again.
  template <class Operation>
  Started stopped_in(Operation operation) {
    outcome(far->start(operation)).value();
    const Started late = far->start([operation](Party& party) {
      return party.worker.next_note().then([operation, &party](const Note&) { return operation(party); });
    });
    stop_far_end_at_its_next_copy();
    const Future<void> go = here->peer.notify("go");
    EXPECT_TRUE(far_end_stops());
    return late;
  }
};

TEST_P(GpuStoppedPeer, HoldsNoRevokeAndItsLatePutWritesNothing) {
  for (const Pairing pairing : {gpu_to_gpu, Pairing{Kind::gpu, Kind::allocated}, Pairing{Kind::pinned, Kind::gpu}}) {
    for (const bool is_paged : {false, true}) {
      SCOPED_TRACE(::testing::Message{} << pairing << (is_paged ? ", in pages" : ""));
      const Block source = registered_at_far_end(pairing.first, 1), pages = near->make(pairing.second, size);
      Grant grant = (*here)[pages].region().grant();
      const Started late = stopped_in([source, is_paged, key = grant.key()](Party& party) {
        const RemoteRegion remote = party.context.import_key(key);
        if (!is_paged) return party.peer.put(party[source].region(), remote);
        const std::array<std::uint32_t, 3> from{0, 5, 9}, to{7, 1, 3};
        return party.peer.put(PageTable{party[source].region(), 32 * KiB}[from], RemotePageTable{remote, 32 * KiB}[to]);
      });
      EXPECT_TRUE(succeeds(grant.revoke()));
      near->refill(pages, 2);
      far->resume();
      EXPECT_TRUE(fails(outcome(late), Errc::revoked));
      EXPECT_TRUE(holds(near->contents(pages), 2));
    }
  }
}

TEST_P(GpuStoppedPeer, HoldsNoReleaseAndItsLateReadSeesNothing) {
  const Block pages = near->make(Kind::gpu, size, 1), copy = registered_at_far_end(Kind::gpu);
  const Started late = stopped_in([copy, key = near->key(pages)](Party& party) {
    return party.peer.read(party[copy].region(), party.context.import_key(key));
  });
  (*here)[pages].region() = {};
  near->refill(pages, 2);
  far->resume();
  EXPECT_TRUE(fails(outcome(late), Errc::stale_key));
  EXPECT_TRUE(holds(far->contents(copy), 1));
}

TEST_P(GpuStoppedPeer, ACopyThatAnotherKeysVetoHitsIsRepeated) {
  for_each_way(std::array{gpu_to_gpu}, [&](Verb verb, Pairing pairing) {
    const Move move = prepare(verb, pairing, scattered(40, {20'000}));
    const detail::cuda::SharedBoard own = detail::cuda::shared_board();
    for (std::uint32_t line = 0; line < detail::CompletionBoard::capacity; ++line)
      own.vetoes->add(detail::CompletionBoard::ticket(line, own.board->count(line) + 1));
    expect_arrival(move);
  });
}

TEST_P(GpuStoppedPeer, HoldsNoCancelledReceiveAndLeavesItsBufferAlone) {
  connect({{"rendezvous_protocol", "direct"}});
  const Block buffer = near->make(Kind::gpu, size), payload = registered_at_far_end(Kind::gpu, 1);
  far->start([=](Party& party) { return party.peer.send(Tag{1}, party[payload].span()); });
  stop_far_end_at_its_next_copy();
  Future<Message> received = here->worker.receive(Tag{1}, (*here)[buffer].span());
  ASSERT_TRUE(far_end_stops());
  received.cancel();
  const Result<Message> result = wait(received);
  EXPECT_TRUE(fails(result, Errc::cancelled));
  EXPECT_THAT(result.message(), ::testing::Not(::testing::HasSubstr("may still touch")));
  far->resume();
  settle();
  EXPECT_TRUE(untouched(near->contents(buffer)));
}

TEST_P(GpuStoppedPeer, LetsAReceiveFromAnySourceTakeAnotherPeersMessage) {
  connect({{"rendezvous_protocol", "direct"}});
  const Block buffer = near->make(Kind::gpu, size), payload = registered_at_far_end(Kind::gpu, 1);
  const Worker other{here->context};
  const Listener listener = here->worker.listen();
  const Endpoint from_other = must(other.connect(listener.address()));
  far->start([=](Party& party) { return party.peer.send(Tag{1}, party[payload].span()); });
  stop_far_end_at_its_next_copy();
  Future<Message> received = here->worker.receive(Tag{1}, (*here)[buffer].span());
  ASSERT_TRUE(far_end_stops());
  Bytes small = pattern(8, 2);
  must(from_other.send(Tag{1}, small));
  EXPECT_EQ(must(std::move(received)).size, small.size());
  far->resume();
  settle();
  small.resize(size);
  EXPECT_TRUE(equal(near->contents(buffer), small));
}

TEST_P(GpuStoppedPeer, HoldsNoCancelledSend) {
  connect({{"rendezvous_protocol", "read"}});
  const Block payload = near->make(Kind::gpu, size, 1), buffer = registered_at_far_end(Kind::gpu);
  const Started received = far->start([=](Party& party) { return party.worker.receive(Tag{1}, party[buffer].span()); });
  stop_far_end_at_its_next_copy();
  Future<void> sent = here->peer.send(Tag{1}, (*here)[payload].span());
  ASSERT_TRUE(far_end_stops());
  sent.cancel();
  EXPECT_THAT(wait(sent).message(), ::testing::Not(::testing::HasSubstr("may still touch")));

  // The receiver must not take what the buffer holds by then for the message.
  near->refill(payload, 2);
  far->resume();
  const Future<void> next = here->peer.send(Tag{1}, (*here)[payload].span().first(size / 2));
  const Result<std::uint64_t> result = outcome(received);
  EXPECT_TRUE(!result || *result == size / 2);
}

TEST_P(GpuStoppedPeer, HoldsNoCancelledPutThatItCopies) {
  const Move move = prepare(Verb::put, {Kind::gpu, Kind::virtual_private}, one_block(size));
  stop_far_end_at_its_next_copy();
  Future<void> put = start(move);
  ASSERT_TRUE(far_end_stops());
  put.cancel();
  EXPECT_TRUE(fails(put, Errc::cancelled));
  far->resume();
  settle();
  EXPECT_TRUE(untouched(destination(move)));
}

TEST_P(GpuStoppedPeer, WithoutKernelsLeavesItsWritesThroughAGrantToTheOwner) {
  connect_to_a_new_process();
  const Block source = far->make(Kind::gpu, size, 1), pages = near->make(Kind::gpu, size);
  const Grant grant = (*here)[pages].region().grant();
  const auto put = [source, key = grant.key()](Party& party) {
    return party.peer.put(party[source].span(), party.context.import_key(key));
  };
  outcome(far->start(put)).value();
  EXPECT_TRUE(holds(near->contents(pages), 1));
  EXPECT_EQ(bytes_by("put", "cuda_ipc peer copies"), size) << report();
}

/// It waits five seconds, and is idle meanwhile.
TEST_P(GpuStoppedPeer, WithoutKernelsHoldsARevokeForABoundedTimeAndItsLateReadFails) {
  if (!is_simulated()) GTEST_SKIP() << "only the simulated driver can stop a process before a copy of its own";
  connect_to_a_new_process();
  const Block pages = near->make(Kind::gpu, size, 1), copy = far->make(Kind::gpu, size);
  Grant grant = (*here)[pages].region().grant();
  const Started late = stopped_in([copy, key = grant.key()](Party& party) {
    return party.peer.read(party[copy].span(), party.context.import_key(key));
  });
  EXPECT_TRUE(fails(grant.revoke(), Errc::timed_out, "do not reuse the memory"));
  far->resume();
  EXPECT_TRUE(fails(outcome(late), Errc::revoked));
  EXPECT_TRUE(succeeds(grant.revoke()));
}

WEFT_ON_ROUTES(GpuStoppedPeer, (std::vector<Route>{{"shm,cuda_ipc", Mode::threaded, Place::other_process}}));

}  // namespace
}  // namespace weft::test
