// Once its pools have grown, no operation allocates: not on the caller's thread, and not on either worker's.
#include "allocation/counting_heap.hpp"
#include "support/traffic.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>

namespace weft::test {
namespace {

constexpr std::size_t in_flight = 8;
const std::size_t striped_size = (emulated ? 32 : 512) * KiB;
const int rounds = emulated ? 8 : 64;

class SteadyState : public Pair {
 protected:
  void SetUp() override {
    if (const char* reason = why_allocations_are_not_counted()) GTEST_SKIP() << reason;
    reconnect({});
  }

  /// Under emulation the transfers are smaller, and so must be the chunks that they are striped in.
  void reconnect(Settings settings) { connect(emulated ? settings.set("min_chunk", "8192") : settings); }

  /// The allocations in some rounds after a warm-up: enough to catch a container that allocates only now and then.
  static std::uint64_t allocations_in(const std::function<void()>& round) {
    const auto window = [&] {
      const std::uint64_t before = allocations();
      for (int i = 0; i < rounds; ++i) round();
      return allocations() - before;
    };
    window();
    window();
    // Timing decides when a pool reaches its full size, and when a route has its first trial. Allocating per operation
    // fails every window.
    constexpr int windows = 8;
    std::uint64_t count = window();
    for (int i = 1; i < windows && count != 0; ++i) count = window();
    return count;
  }

  /// Starts `in_flight` operations, and returns what waits for them.
  static auto start_all(const auto& start) {
    std::array<decltype(start(std::size_t{})), in_flight> futures;
    for (std::size_t i = 0; i < in_flight; ++i) futures[i] = start(i);
    return futures;
  }
  static void finish_all(auto futures) {
    for (auto& future : futures) must(future);
  }

  /// Gives each operation in flight its own slot of `size` bytes on both sides.
  void prepare(Memory kind, std::size_t size) {
    slot_size_ = size;
    local = a->filled(kind, in_flight * size, 1);
    target = b->memory(kind, in_flight * size);
    remote = a->import(target);
  }
  [[nodiscard]] auto slot(const auto& region, std::size_t index) const {
    return region.slice(index * slot_size_, slot_size_);
  }

  /// Measures `round` on each kind of memory. It must have moved the pattern to `target`.
  void expect_none(std::initializer_list<std::size_t> sizes, const std::function<void()>& round) {
    for (const Memory kind : all_memory) {
      for (const std::size_t size : sizes) {
        prepare(kind, size);
        EXPECT_EQ(allocations_in(round), 0U) << size << " bytes of " << kind;
        must(a->peer.flush());
        catch_up(b->worker);
        EXPECT_TRUE(holds(target.bytes(), 1)) << size << " bytes of " << kind;
      }
    }
  }

  auto start_sends() {
    return start_all([&](std::size_t i) { return a->peer.send(Tag{i}, slot(local, i)); });
  }
  auto start_receives() {
    return start_all([&](std::size_t i) { return b->worker.receive(Tag{i}, slot(target, i)); });
  }
  /// Messages that find their receives posted, then messages that wait for them.
  void exchange_messages() {
    auto receives = start_receives();
    catch_up(b->worker);
    finish_all(start_sends());
    finish_all(std::move(receives));

    auto sends = start_sends();
    must(a->peer.flush());
    finish_all(start_receives());
    finish_all(std::move(sends));
  }

  Region local;
  Region target;
  RemoteRegion remote;

 private:
  std::size_t slot_size_ = 0;
};

/// Stops the compiler from leaving out an allocation that nothing uses.
template <class T>
T* kept(T* block) {
  T* volatile copy = block;
  return copy;
}

TEST_P(SteadyState, TheCountSeesEveryWayToAllocateOnAnyThread) {
  struct alignas(256) Aligned {
    char byte;
  };
  const auto allocate_six_times = [] {
    std::free(kept(std::realloc(kept(std::malloc(8)), 4096)));
    std::free(kept(std::calloc(1, 8)));
    std::free(kept(std::aligned_alloc(64, 64)));
    delete kept(new int);
    delete kept(new Aligned);
  };
  EXPECT_GE(allocations_in(allocate_six_times), 6U * rounds);
  EXPECT_GE(allocations_in([&] { must(b->worker.run(allocate_six_times)); }), 6U * rounds);
  EXPECT_EQ(allocations_in([] {}), 0U);
}

TEST_P(SteadyState, EagerMessagesDoNotAllocate) {
  reconnect({{"rendezvous_threshold", "inf"}});
  expect_none({8, lane() == "verbs" ? verbs_eager_limit : 32 * KiB}, [&] { exchange_messages(); });
  EXPECT_EQ(used(a->peer.metrics(), "rendezvous").operations, 0U);
}

TEST_P(SteadyState, RendezvousDoesNotAllocateByAnyProtocol) {
  for (const char* protocol : {"direct", "read", "fragments"}) {
    SCOPED_TRACE(protocol);
    local = {};
    target = {};
    reconnect({{"rendezvous_protocol", protocol}});
    expect_none({striped_size / 2}, [&] { exchange_messages(); });
    EXPECT_EQ(used(a->peer.metrics(), "eager").operations, 0U);
  }
}

TEST_P(SteadyState, SynchronousSendsWildcardsAndClaimsDoNotAllocate) {
  expect_none({8}, [&] {
    auto sends = start_all([&](std::size_t i) { return a->peer.send_sync(Tag{i}, slot(local, i)); });
    finish_all(start_all([&](std::size_t i) {
      must(b->worker.probe(Match::any()));
      return b->worker.receive(must(b->worker.claim(Match::any())), slot(target, i));
    }));
    finish_all(std::move(sends));
  });
}

TEST_P(SteadyState, EverNewTagsDoNotAllocate) {
  std::uint64_t tag = 0;
  expect_none({8}, [&] {
    finish_all(start_all([&](std::size_t i) { return a->peer.send(Tag{tag + i}, slot(local, i)); }));
    finish_all(start_all([&](std::size_t i) { return b->worker.receive(Tag{tag + i}, slot(target, i)); }));
    tag += in_flight;
  });
}

/// Sends each slot as an active message whose header is the slot's number, and waits for a message back for each.
class ActiveSteadyState : public SteadyState {
 protected:
  static std::size_t slot_number(std::span<const std::byte> header) { return std::to_integer<std::size_t>(header[0]); }

  void expect_none_for_any_size() {
    expect_none({8, striped_size / 2}, [&] {
      // Orders the handler's use of this fixture after `prepare`.
      catch_up(b->worker);
      auto answers = start_all([&](std::size_t /*i*/) { return a->worker.receive(Tag{1}, {}); });
      finish_all(start_all([&](std::size_t i) {
        return a->peer.send_active(1, std::array{static_cast<std::byte>(i)}, slot(local, i));
      }));
      finish_all(std::move(answers));
    });
  }
};

TEST_P(ActiveSteadyState, MessagesForAWholePayloadHandlerDoNotAllocate) {
  b->worker.on_active_message(1, [this](const ActiveMessage& message) {
    std::ranges::copy(message.payload, slot(target, slot_number(message.header)).bytes().begin());
    message.source.send(Tag{1}, {});
  });
  expect_none_for_any_size();
}

TEST_P(ActiveSteadyState, MessagesForAHeaderHandlerDoNotAllocate) {
  b->worker.on_active_header(1, [this](std::span<const std::byte> header, Claim claim) {
    b->worker.receive(std::move(claim), slot(target, slot_number(header))).then([](const Message& message) {
      message.source.send(Tag{1}, {});
    });
  });
  expect_none_for_any_size();
}

TEST_P(SteadyState, PutsReadsAndFlushesDoNotAllocate) {
  expect_none({8, striped_size}, [&] {
    finish_all(start_all([&](std::size_t i) { return a->peer.put(slot(local, i), slot(remote, i)); }));
    must(a->peer.flush());
    finish_all(start_all([&](std::size_t i) { return a->peer.read(slot(local, i), slot(remote, i)); }));
  });
}

// Both go backwards, so that no two neighbours merge, and have more pieces than fit in one chunk.
const std::size_t pieces = emulated ? 80 : 1280;

TEST_P(SteadyState, ListsDoNotAllocate) {
  std::vector<Element> elements(pieces);
  expect_none({8 * pieces / in_flight, KiB * pieces / in_flight}, [&] {
    const std::size_t size = local.size() / pieces;
    for (std::size_t i = 0; i < pieces; ++i) {
      elements[pieces - 1 - i] = {local.slice(i * size, size), remote.slice(i * size, size)};
    }
    must(a->peer.put(elements, {}, Completion::visible_at_target));
    must(a->peer.read(elements));
  });
}

TEST_P(SteadyState, PagesDoNotAllocate) {
  std::vector<std::uint32_t> indices(pieces);
  std::iota(indices.rbegin(), indices.rend(), 0);
  for (const Memory kind : all_memory) {
    prepare(kind, KiB * pieces / in_flight);
    const PageTable here{local, KiB};
    const RemotePageTable there{remote, KiB};
    const auto round = [&] {
      must(a->peer.put(here[indices], there[indices], {}, Completion::visible_at_target));
      must(a->peer.read(here[indices], there[indices]));
    };
    EXPECT_EQ(allocations_in(round), 0U) << kind;
    EXPECT_TRUE(holds(target.bytes(), 1));
  }
}

TEST_P(SteadyState, SignalsAndTheWaitsForThemDoNotAllocate) {
  for (const Memory kind : all_memory) {
    const Region counter = b->memory(kind, 8);
    const RemoteRegion remote_counter = a->import(counter);
    std::uint64_t count = 0;
    expect_none({8}, [&] {
      auto reached = b->worker.wait_counter(counter, count += in_flight);
      finish_all(start_all(
          [&](std::size_t i) { return a->peer.put(slot(local, i), slot(remote, i), Signal::add(remote_counter)); }));
      must(reached);
      finish_all(
          start_all([&](std::size_t i) { return a->peer.read(slot(local, i), slot(remote, i), Signal::note(i)); }));
      finish_all(start_all([&](std::size_t /*i*/) { return b->worker.next_note(); }));
    });
  }
}

TEST_P(SteadyState, AtomicsDoNotAllocate) {
  for (const Memory kind : all_memory) {
    prepare(kind, 8);
    const auto round = [&] {
      finish_all(start_all([&](std::size_t i) { return a->peer.swap(slot(remote, i), 1); }));
      finish_all(start_all([&](std::size_t i) { return a->peer.fetch_add(slot(remote, i), 1); }));
      finish_all(start_all([&](std::size_t i) { return a->peer.compare_swap(slot(remote, i), 2, 3); }));
    };
    EXPECT_EQ(allocations_in(round), 0U) << kind;
    EXPECT_EQ(load_word(target.bytes()), 3U);
  }
}

TEST_P(SteadyState, CoroutinesWhenAllAndDeadlinesDoNotAllocate) {
  const auto transfer = [&](std::size_t i) -> Future<void> {
    auto receive = b->worker.receive(Tag{i}, slot(target, i)).timeout(1h);
    auto both = when_all(a->peer.send(Tag{i}, slot(local, i)), std::move(receive));
    co_await both;
    co_await a->peer.flush();
  };
  expect_none({8}, [&] { finish_all(start_all(transfer)); });
}

TEST_P(SteadyState, ThenAndRunDoNotAllocate) {
  expect_none({8}, [&] {
    auto answered = start_all([&](std::size_t i) {
      return b->worker.receive(Tag{i}, slot(target, i)).then([](const Message& message) {
        return message.source.send(message.tag, {});
      });
    });
    finish_all(start_all([&](std::size_t i) {
      return a->worker.run([this, i] { return a->peer.send(Tag{i}, slot(local, i)); }).then([this, i] {
        return a->worker.receive(Tag{i}, {});
      });
    }));
    finish_all(std::move(answered));
  });
}

WEFT_ON_EVERY_LINK(SteadyState);
WEFT_ON_EVERY_LINK(ActiveSteadyState);

}  // namespace
}  // namespace weft::test
