// A bad argument in a kernel gets its status, writes nothing, and spoils nothing.
#include "channels/rig.hpp"

namespace weft::test {
namespace {

class BadArguments : public Rig {
 protected:
  static constexpr std::uint64_t size = 40'000, most = ~std::uint64_t{0};

  /// Each call fails with `status`, and so does its request.
  static void expect_status(Status status, Calls calls) {
    for (std::size_t i = 0; i < calls.size(); ++i) {
      Call wait = wait_request({}).gives(status);
      wait.step.list = calls[i].step.list;
      EXPECT_TRUE(plays(shape(), {calls[i].gives(status), Call{calls[i]}.with_request(), wait}))
          << "call " << i << " of those for \"" << device::name(status) << '"';
    }
  }

  /// The bad part comes late among good ones, where another thread than the first checks it.
  Call among_good_parts(const Part& bad) {
    std::vector<Part> parts(200, {data, 0, 0, 16});
    parts[197] = bad;
    return put_parts(list, upload(parts), parts.size(), {tally});
  }
};

TEST_P(BadArguments, WriteNothing) {
  prepare(size, {{"transports", route() == Route::mapped ? "shm,cuda_ipc" : "shm,tcp"}});
  const auto [other, way_to_other] = add_side(Route::shm_to_heap);
  const Region elsewhere = other.memory(Memory::heap, 64);
  const RemoteRegion remote = a->import(target);
  const Element whole{source, remote};
  const Element counting{{}, a->import(words)};
  const Element at_other{source.slice(0, 64), a->import(elsewhere)};
  const Element uneven{source.slice(0, 100), remote.slice(0, 200)};
  constexpr std::uint32_t askew = 2, longer_there = 3, longer_here = 4, far = 5, missing = 6;
  list =
      list_of({whole, counting, {{}, a->import(words).slice(4, 32)}, uneven, {source, remote.slice(0, 100)}, at_other});
  const DeviceList with_uneven = list_of({whole, counting, uneven});
  const DeviceList with_two_peers = list_of({whole, counting, at_other});
  const DeviceList plain = list_to(remote);
  const Part good{data, 0, 0, size};

  expect_status(Status::invalid_argument,
                {put({}, good), put_all({}), increment({}, {0}), put_parts(list, nullptr, 1, {tally})});
  expect_status(Status::bad_index, {put(list, {missing, 0, 0, 8}, {tally}), put(list, {Counter::none, 0, 0, 8}),
                                    put(list, good, {missing}), put_all(plain, {2}), increment(list, {missing}),
                                    increment(list, {}), among_good_parts({missing})});
  expect_status(Status::out_of_bounds, {put(list, {data, 1, 0, size}, {tally}), put(list, {data, 0, 1, size}),
                                        put(list, {data, 0, size + 1, 0}), put(list, {data, most, 0, 2}),
                                        put(list, {data, 0, most - 7, 16}), put(list, {data, 8, 8, most - 7}),
                                        put(list, {longer_there, 0, 0, 101}), put(list, {longer_here, 0, 0, 101}),
                                        put(list, good, {tally, 1, 64}), increment(list, {tally, 1, most - 7}),
                                        put_all(plain, {tally, 1, 64}), among_good_parts({data, 0, size - 1, 2})});
  expect_status(Status::no_local_memory,
                {put(list, {tally, 0, 0, 8}), put_all(plain), among_good_parts({tally, 0, 0, 8})});
  expect_status(Status::length_mismatch, {put_all(with_uneven, {tally})});
  expect_status(Status::misaligned,
                {put(list, good, {tally, 1, 4}), put(list, good, {askew}), increment(list, {askew, 1, 8})});
  expect_status(Status::mixed_peers,
                {put(list, good, {far}), put_all(with_two_peers, {tally}), among_good_parts({far, 0, 0, 8})});

  for (const DeviceList& each : {with_uneven, with_two_peers, plain}) EXPECT_TRUE(succeeds(each.flush()));
  EXPECT_TRUE(has_arrived(0));
  EXPECT_TRUE(untouched(look_at(words)));
  EXPECT_TRUE(untouched(elsewhere.bytes()));

  // The list still works, up to the very limits.
  EXPECT_TRUE(
      plays(shape(), {put(list, {data, size, size, 0}), increment(list, {askew, 9, 4}), put(list, good, {tally})}));
  expect(good);
  EXPECT_TRUE(has_arrived(1));
  EXPECT_EQ(word_at(words, 1), 9);
}

WEFT_IN_SCENES(BadArguments, some_scenes());

}  // namespace
}  // namespace weft::test
