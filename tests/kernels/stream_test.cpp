// A stream that waits for a counter.
#include "channels/rig.hpp"
#include "kernels/runtime.hpp"

#include <thread>

namespace weft::test {
namespace {

constexpr std::size_t payload_size = 50'000;
constexpr Part whole_payload{0, 0, 0, payload_size};

class StreamWaits : public Rig {
 protected:
  /// In pinned memory, and `pending` until a wait has ended.
  static Status* fresh_status() {
    static auto* const status = static_cast<Status*>(machine::allocate_shared(sizeof(Status)));
    *status = Status::pending;
    return status;
  }

  void put_from_host(const Bytes& payload) const {
    EXPECT_TRUE(succeeds(a->peer.put(payload, a->import(target), Signal::add(a->import(words).slice(16, 8), 1))));
  }

  static void expect_held_up(const Stream& stream) {
    std::this_thread::sleep_for(10ms);
    EXPECT_EQ(cudaStreamQuery(stream), cudaErrorNotReady);
  }
};

TEST_P(StreamWaits, EndAtTheirLimitOrAtOnce) {
  prepare(payload_size);
  const Stream stream;
  Status* status = fresh_status();
  counters.wait_on(stream, 2, 1, status, 10ms);
  stream.synchronize();
  EXPECT_EQ(*status, Status::timed_out);

  put_from_host(pattern(payload_size, source_seed));
  must(a->peer.flush());
  counters.wait_on(stream, 2, 1, nullptr, 5s);
  counters.wait_on(stream, 2, 1, reinterpret_cast<Status*>(source.data()), 5s);
  stream.synchronize();
  EXPECT_EQ(static_cast<Status>(word_at(source) & 0xffff'ffffU), Status::ok);
}

TEST_P(StreamWaits, RefuseBadArguments) {
  prepare(payload_size);
  const Stream stream;
  Status pageable = Status::pending;
  EXPECT_TRUE(fails(attempt([&] { counters.wait_on(stream, word_count, 0); }), Errc::out_of_bounds));
  EXPECT_TRUE(fails(attempt([&] { DeviceCounters{}.wait_on(stream, 0, 0); }), Errc::invalid_argument));
  EXPECT_TRUE(fails(attempt([&] { counters.wait_on(stream, 0, 0, &pageable); }), Errc::invalid_argument));
  stream.synchronize();
}

TEST_P(StreamWaits, ConcurrentCloseEndsThem) {
  prepare(payload_size);
  const Stream stream;
  Status* status = fresh_status();
  counters.wait_on(stream, 2, 1, status, 5s);
  expect_held_up(stream);
  EXPECT_TRUE(succeeds(a->peer.close()));
  stream.synchronize();
  EXPECT_EQ(*status, Status::closed);
}

TEST_P(StreamWaits, ConcurrentPutsReleaseThemAlsoInAGraph) {
  prepare(payload_size);
  const Stream stream;
  const Plan reader{{compare(source, target, whole_payload), reset_counter(counters, 2)}};
  Status* status = fresh_status();
  const auto wait_and_read = [&] {
    counters.wait_on(stream, 2, 1, status, 5s);
    enqueue(stream, shape(), reader.script());
  };
  const Graph graph{stream, wait_and_read};
  for (std::uint64_t run = 1; run <= 4 && !HasFailure(); ++run) {
    SCOPED_TRACE(run == 1 ? "in the stream" : "in the graph");
    const Bytes payload = pattern(payload_size, run);
    overwrite(source.bytes(), payload);
    *status = Status::pending;
    run == 1 ? wait_and_read() : graph.launch(stream);
    expect_held_up(stream);
    put_from_host(payload);
    stream.synchronize();
    EXPECT_EQ(*status, Status::ok);
    EXPECT_TRUE(reader.went_well(run));
  }
}

WEFT_IN_SCENES(StreamWaits, scenes({Route::mapped, Route::tcp_to_gpu}, {Level::block}));

}  // namespace
}  // namespace weft::test
