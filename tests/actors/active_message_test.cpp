// Active messages: a handler by id, with a header and a payload of any size.
#include "support/traffic.hpp"

#include <atomic>
#include <memory>
#include <mutex>

namespace weft::test {
namespace {

/// Copies of what a handler was given, for the test's thread to read.
class Inbox {
 public:
  struct Entry {
    Endpoint source;
    Bytes header;
    Bytes payload;
  };

  void add(const ActiveMessage& message) {
    const std::scoped_lock lock{mutex_};
    entries_.push_back({message.source, Bytes{message.header.begin(), message.header.end()},
                        Bytes{message.payload.begin(), message.payload.end()}});
  }
  std::size_t size() {
    const std::scoped_lock lock{mutex_};
    return entries_.size();
  }
  Entry at(std::size_t index) {
    const std::scoped_lock lock{mutex_};
    return entries_.at(index);
  }

 private:
  std::mutex mutex_;
  std::vector<Entry> entries_;
};

class ActiveMessages : public Pair {
 protected:
  [[nodiscard]] std::shared_ptr<Inbox> collect(std::uint16_t id) const {
    auto inbox = std::make_shared<Inbox>();
    b->worker.on_active_message(id, [inbox](const ActiveMessage& message) { inbox->add(message); });
    return inbox;
  }
  [[nodiscard]] bool fills(Inbox& inbox, std::size_t count) const {
    return eventually([&] { return inbox.size() >= count; }) && inbox.size() == count;
  }

  /// Small and large in turn, so that a small one could overtake. Message `i` has header `i` and payload `100 + i`.
  void send_series(std::uint16_t id) {
    for (std::size_t i = 0; i < series_sizes.size(); ++i) {
      payloads_.push_back(pattern(series_sizes[i], 100 + i));
      sends.push_back(a->peer.send_active(id, pattern(i + 1, i), payloads_.back()));
    }
  }
  void expect_series(Inbox& inbox) {
    ASSERT_TRUE(fills(inbox, series_sizes.size()));
    for (std::size_t i = 0; i < series_sizes.size(); ++i) {
      const Inbox::Entry entry = inbox.at(i);
      EXPECT_TRUE(entry.source == b->peer);
      EXPECT_TRUE(entry.header == pattern(i + 1, i)) << "message " << i;
      EXPECT_EQ(entry.payload.size(), series_sizes[i]);
      EXPECT_TRUE(holds(entry.payload, 100 + i));
    }
    EXPECT_TRUE(all_succeed(sends));
  }

  static inline const std::array series_sizes{small_size, large_size, std::size_t{0}, 200 * KiB, 60 * KiB, small_size};
  std::vector<Future<void>> sends;

 private:
  std::vector<Bytes> payloads_;
};

TEST_P(ActiveMessages, ReachTheHandlerWholeAndInOrderAtAnySize) {
  const auto inbox = collect(1);
  catch_up(b->worker);
  send_series(1);
  expect_series(*inbox);
  EXPECT_GE(used(a->peer.metrics(), "rendezvous").bytes, large_size);
}

TEST_P(ActiveMessages, WaitForAHandlerThatIsSetLateWithoutBlockingOtherIds) {
  send_series(1);
  const auto other = collect(2);
  must(a->peer.send_active(2, {}));
  EXPECT_TRUE(fills(*other, 1));
  EXPECT_TRUE(delivers(a->peer, b->worker));
  expect_series(*collect(1));
}

TEST_P(ActiveMessages, GoToTheHandlerOfTheirIdAndNeverToAReceive) {
  auto wildcard = b->worker.receive(Match::any());
  const auto lowest = collect(0);
  const auto highest = collect(0xffff);
  a->peer.send_active(0xffff, pattern(8, 1));
  a->peer.send_active(0, pattern(8, 2));
  a->peer.send_active(0xff, pattern(8, 3));
  settle();
  ASSERT_TRUE(fills(*lowest, 1));
  ASSERT_TRUE(fills(*highest, 1));
  EXPECT_TRUE(holds(highest->at(0).header, 1));
  EXPECT_TRUE(holds(lowest->at(0).header, 2));
  EXPECT_FALSE(wildcard.ready());
  EXPECT_TRUE(nothing_waits(b->worker));
}

TEST_P(ActiveMessages, WaitAgainAfterTheirHandlerIsRemoved) {
  const auto removed = collect(1);
  b->worker.on_active_message(1, nullptr);
  catch_up(b->worker);
  send_series(1);
  settle();
  expect_series(*collect(1));
  EXPECT_EQ(removed->size(), 0U);
}

TEST_P(ActiveMessages, LetAHandlerReplaceItself) {
  const auto first = std::make_shared<Inbox>();
  const auto rest = std::make_shared<Inbox>();
  b->worker.on_active_message(1, [this, first, rest](const ActiveMessage& message) {
    b->worker.on_active_message(1, [rest](const ActiveMessage& later) { rest->add(later); });
    first->add(message);  // The running handler must still have its captures.
  });
  for (int i = 0; i < 3; ++i) a->peer.send_active(1, {});
  EXPECT_TRUE(fills(*rest, 2));
  EXPECT_EQ(first->size(), 1U);
}

TEST_P(ActiveMessages, TakeAHeaderUpToTheLimitBesideAnyPayload) {
  const auto inbox = collect(1);
  const Bytes too_long(Endpoint::max_header_size + 1);
  EXPECT_TRUE(fails(a->peer.send_active(1, too_long), {Errc::invalid_argument, Errc::limit_exceeded}, "4096"));

  // With the header, some of these payloads no longer fit the frame that they would fit alone.
  const std::array sizes{std::size_t{0}, verbs_eager_limit - 1, 62 * KiB, 126 * KiB, large_size};
  const Bytes header = pattern(Endpoint::max_header_size, 1);
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const Bytes payload = pattern(sizes[i], 2);
    must(a->peer.send_active(1, header, payload));
    ASSERT_TRUE(fills(*inbox, i + 1));
    EXPECT_TRUE(inbox->at(i).header == header);
    EXPECT_TRUE(inbox->at(i).payload == payload);
  }
}

TEST_P(ActiveMessages, AboveTheAllocationLimitAreNotHandedOverAndDoNotBlockLaterOnes) {
  connect({{"max_allocated_message", std::to_string(256 * KiB)}, {"log", "off"}});
  const auto inbox = collect(1);
  const Bytes payload = pattern(large_size, 1);
  auto too_large = a->peer.send_active(1, pattern(8, 1), payload);
  a->peer.send_active(1, pattern(8, 2));
  EXPECT_TRUE(too_large.wait_for(patience));
  ASSERT_TRUE(fills(*inbox, 1));
  EXPECT_TRUE(holds(inbox->at(0).header, 2));
}

TEST_P(ActiveMessages, CanLandInTheHandlersOwnMemory) {
  // Once with the handler waiting for the messages, and once the other way round.
  for (const std::uint16_t id : {1, 2}) {
    sends.clear();
    const auto slots = std::make_shared<std::vector<Bytes>>();
    const auto arrivals = std::make_shared<std::vector<Future<Message>>>();
    const auto set_handler = [&] {
      b->worker.on_active_header(id, [this, id, slots, arrivals](std::span<const std::byte> header, Claim claim) {
        EXPECT_EQ(header.size(), slots->size() + 1);
        EXPECT_TRUE(holds(header, slots->size()));
        EXPECT_EQ(claim.message().tag.value, id);
        EXPECT_TRUE(claim.message().source == b->peer);
        Bytes& slot = slots->emplace_back(claim.message().size);
        arrivals->push_back(b->worker.receive(std::move(claim), slot));
      });
      catch_up(b->worker);
    };
    if (id == 1) set_handler();
    send_series(id);
    settle();
    if (id == 2) set_handler();
    ASSERT_TRUE(all_succeed(sends));

    // A small send ends before its handler runs, and waiting messages take their turns by time.
    const auto count = [&] { return must(b->worker.run([arrivals] { return arrivals->size(); })); };
    ASSERT_TRUE(eventually([&] { return count() == series_sizes.size(); }));
    for (std::size_t i = 0; i < series_sizes.size(); ++i) {
      EXPECT_EQ(must((*arrivals)[i]).size, series_sizes[i]);
      EXPECT_TRUE(holds((*slots)[i], 100 + i));
    }
  }
}

TEST_P(ActiveMessages, KeepTheirPayloadForAClaimThatOutlivesTheHandler) {
  const auto kept = std::make_shared<Claim>();
  b->worker.on_active_header(1,
                             [kept](std::span<const std::byte> /*header*/, Claim claim) { *kept = std::move(claim); });
  for (const std::size_t size : small_and_large) {
    const Bytes payload = pattern(size, 1);
    auto send = a->peer.send_active(1, {}, payload);
    // Reuses the lane's buffers, where the payload first was.
    ASSERT_TRUE(delivers(a->peer, b->worker));
    Bytes buffer(size);
    must(b->worker.receive(std::move(*kept), buffer));
    EXPECT_TRUE(holds(buffer, 1));
    EXPECT_TRUE(succeeds(send));
  }
}

TEST_P(ActiveMessages, LetHandlersPostToEachOther) {
  constexpr std::uint64_t hops = 1000;
  const auto count = std::make_shared<std::atomic<std::uint64_t>>(0);
  const auto bounce = [count](const ActiveMessage& message) {
    EXPECT_TRUE(holds(message.header, *count));
    if (const std::uint64_t hop = ++*count; hop < hops) {
      message.source.send_active(1, pattern(8, hop));
    } else {
      message.source.send(Tag{1}, {});
    }
  };
  a->worker.on_active_message(1, bounce);
  b->worker.on_active_message(1, bounce);
  a->peer.send_active(1, pattern(8, 0));
  must(b->worker.receive(Tag{1}));
  EXPECT_EQ(count->load(), hops);
}

TEST_P(ActiveMessages, RefuseToBlockInAHandler) {
  const auto outcome = std::make_shared<Result<void>>();
  b->worker.on_active_message(1, [this, outcome](const ActiveMessage& message) {
    *outcome = attempt([&] { b->worker.next_note().get(); });
    message.source.send(Tag{1}, {});
  });
  a->peer.send_active(1, {});
  must(a->worker.receive(Tag{1}));
  catch_up(b->worker);
  EXPECT_TRUE(fails(*outcome, Errc::would_deadlock));
  EXPECT_TRUE(delivers(a->peer, b->worker));
}

TEST_P(ActiveMessages, RefuseToWaitForAnotherWorkersMetricsInAHandler) {
  const Worker other{b->context, Mode::threaded};
  Result<void> outcome;
  b->worker.on_active_message(1, [&](const ActiveMessage& message) {
    outcome = attempt([&] { static_cast<void>(other.metrics()); });
    message.source.send(Tag{1}, {});
  });
  a->peer.send_active(1, {});
  must(a->worker.receive(Tag{1}));
  catch_up(b->worker);
  EXPECT_TRUE(fails(outcome, Errc::would_deadlock));
}

TEST_P(ActiveMessages, AreAllHandledBeforeTheirSendersEndIsAnnounced) {
  constexpr int count = 100;
  for (const bool is_closed_in_order : {true, false}) {
    connect({});
    const auto handled = std::make_shared<std::atomic<int>>(0);
    const auto at_peer_down = std::make_shared<std::atomic<int>>(-1);
    b->worker.on_peer_down([=](const Endpoint& /*peer*/, const Error& /*cause*/) { *at_peer_down = handled->load(); });
    // Those without a handler hold nothing up.
    must(a->peer.send_active(2, {}));
    for (int sent = 0; sent < count; ++sent) must(a->peer.send_active(1, {}));
    must(a->peer.flush());
    b->worker.on_active_message(1, [=](const ActiveMessage& /*message*/) {
      std::this_thread::sleep_for(200us);
      ++*handled;
    });
    Future<void> closing = a->peer.close();
    if (!is_closed_in_order) closing.cancel();
    ASSERT_TRUE(eventually([&] { return !b->peer.alive(); }));
    static_cast<void>(wait(b->peer.closed()));
    EXPECT_EQ(*handled, count);
    ASSERT_TRUE(eventually([&] { return *at_peer_down != -1; }));
    EXPECT_EQ(*at_peer_down, count);
  }
}

WEFT_ON_EVERY_LINK(ActiveMessages);

}  // namespace
}  // namespace weft::test
