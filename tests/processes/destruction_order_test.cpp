// A context, a worker, an endpoint, a region and futures go in each of their 120 orders, with operations in flight to
// another process.
#include "processes/holdings.hpp"
#include "processes/party.hpp"

#include <algorithm>
#include <future>

namespace weft::test {
namespace {

constexpr std::size_t order_size = 160 * KiB;  // Above every lane's largest frame.
constexpr Tag order_cue{1};

/// Offers memory, echoes each active message's header as a cue, and sends a large message after it.
const auto order_partner = [](const Channel& parent) {
  Host host{hear_settings(parent)};
  const Region memory = host.filled(Memory::allocated, order_size, 1);
  host.worker.on_active_message(1, [&](const ActiveMessage& message) {
    message.source.send(order_cue, ConstBuffer{});
    message.source.send(Tag{2}, memory);
  });
  parent.tell(host.listener.address());
  tell_key(parent, host, memory.key());
  parent.await_finish();
  host.worker.on_active_message(1, {});
};

/// One of each, named by its first letter.
struct Belongings {
  void destroy(std::string_view order) {
    for (const char part : order) {
      if (part == 'c') context.reset();
      if (part == 'e') endpoint = {};
      if (part == 'f') futures.clear();
      if (part == 'r') region.release();
      if (part == 'w') worker.reset();
    }
  }

  std::optional<Context> context;
  std::optional<Worker> worker;
  Endpoint endpoint;
  Region region;
  std::vector<Future<void>> futures;
};

class DestructionOrder : public Processes {
 protected:
  void SetUp() override {
    tell_settings(partner, on_lane());
    address = partner.hear();
    key = partner.hear();
  }

  void destroy_in(const std::string& order, Mode mode, bool from_a_continuation) {
    Belongings own;
    const Worker& worker = own.worker.emplace(own.context.emplace(on_lane({{"spin", "0us"}})), mode);
    const Endpoint& peer = own.endpoint = must(worker.connect(address));
    const RemoteRegion remote = own.context->import_key(key);
    own.region = own.context->allocate(3 * order_size);
    const auto third = [&](std::size_t index) { return own.region.slice(index * order_size, order_size); };

    // These are kept, to see that each completes. Nobody receives the sends.
    std::vector<Future<void>> witnesses;
    std::promise<void> destroyed;
    const std::future<void> gone = destroyed.get_future();
    const auto post = [&] {
      for (auto* futures : {&own.futures, &witnesses}) {
        futures->push_back(peer.send(Tag{3}, third(0)));
        futures->push_back(peer.put(third(0), remote, {}, Completion::visible_at_target));
        futures->push_back(peer.read(third(1), remote));
        futures->push_back(peer.receive(Tag{2}, third(2)).then([](const Message& /*message*/) {}));
        futures->push_back(peer.flush().timeout(1h));
      }
    };
    if (from_a_continuation) {
      // Its own future is among those that it destroys.
      own.futures.push_back(peer.receive(order_cue, MutableBuffer{}).then([&](const Message& /*cue*/) {
        post();
        own.destroy(order);
        destroyed.set_value();
      }));
      Future<void> ended = peer.closed();
      Endpoint{peer}.send_active(1, {});
      ASSERT_TRUE(ended.wait_for(patience));
      ASSERT_EQ(gone.wait_for(patience), std::future_status::ready);
    } else {
      peer.send_active(1, {});
      post();
      own.destroy(order);
    }
    for (Future<void>& witness : witnesses) {
      const Result<void> outcome = wait(witness);
      EXPECT_TRUE(outcome || fails(outcome, Errc::closed)) << outcome.message();
    }
  }

  void destroy_in_every_order(Mode mode, bool from_a_continuation) {
    std::string order = "cefrw";
    // The first may set up what all later ones share.
    destroy_in(order, Mode::threaded, false);
    const Holdings before = holdings();
    // To save time, shm and tcp take every other order each, and slow builds fewer, unless TEST_ORDER_STEP is 1.
    const std::size_t step = count_from("TEST_ORDER_STEP", emulated ? 40 : sanitized ? 7 : 2);
    std::size_t count = (lane() == "shm") == from_a_continuation ? 0 : 1;
    do {
      SCOPED_TRACE(order);
      if (count++ % step == 0) destroy_in(order, mode, from_a_continuation);
    } while (std::ranges::next_permutation(order).found && !HasFailure());
    const auto is_all_given_back = [&] {
      const Holdings now = holdings();
      return now.descriptors <= before.descriptors && now.shared_mappings <= before.shared_mappings &&
             now.threads <= before.threads;
    };
    EXPECT_TRUE(comes_true(is_all_given_back)) << holdings() << "; before, " << before;
  }

  Child partner{order_partner};
  std::string address;
  std::string key;
};

TEST_P(DestructionOrder, IsFreeForAThreadedWorker) { destroy_in_every_order(Mode::threaded, false); }
TEST_P(DestructionOrder, IsFreeForAnInlineWorker) { destroy_in_every_order(Mode::inline_progress, false); }
TEST_P(DestructionOrder, IsFreeInAThreadedWorkersContinuation) { destroy_in_every_order(Mode::threaded, true); }
TEST_P(DestructionOrder, IsFreeInAnInlineWorkersContinuation) { destroy_in_every_order(Mode::inline_progress, true); }

WEFT_ON_EVERY_LANE(DestructionOrder);

}  // namespace
}  // namespace weft::test
