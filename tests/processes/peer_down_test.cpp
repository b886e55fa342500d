// Who is told that a peer has gone down, and when.
#include "processes/party.hpp"

#include <future>
#include <mutex>

namespace weft::test {
namespace {

/// What a worker's handler has been told. Declare it before the worker.
class Obituaries {
 public:
  using Entry = std::pair<Endpoint, Error>;

  void subscribe(const Worker& worker) {
    worker.on_peer_down([this](const Endpoint& peer, const Error& cause) {
      const std::scoped_lock lock{mutex_};
      entries_.emplace_back(peer, cause);
    });
  }
  std::vector<Entry> take() {
    const std::scoped_lock lock{mutex_};
    return std::exchange(entries_, {});
  }
  /// Waits for one, which must be the only one.
  Entry next(const Worker& worker) {
    std::vector<Entry> entries;
    EXPECT_TRUE(comes_true([&] {
      worker.progress();
      entries = take();
      return !entries.empty();
    }));
    EXPECT_EQ(entries.size(), 1U);
    return entries.at(0);
  }

 private:
  std::mutex mutex_;
  std::vector<Entry> entries_;
};

const auto idler = [](const Channel& parent) {
  const Visitor visitor{parent};
  parent.await_finish();
};

using PeerDownHandler = Processes;

TEST_P(PeerDownHandler, IsCalledOnceForAPeerThatDiesOrLeavesAndNotForACloseFromHere) {
  for (const Mode mode : {Mode::threaded, Mode::inline_progress}) {
    Obituaries told;
    Host host{on_lane(), mode};
    told.subscribe(host.worker);
    for (const Errc code : {Errc::peer_lost, Errc::closed}) {
      Child child{idler};
      host.admit(child);
      Future<Message> receive = host.peer.receive(Tag{1}, MutableBuffer{});
      catch_up(host.worker);
      code == Errc::peer_lost ? child.kill() : child.finish();
      const auto [peer, cause] = told.next(host.worker);
      EXPECT_TRUE(peer == host.peer);
      EXPECT_TRUE(check_failure(cause, {code}, host.peer.name()));
      EXPECT_TRUE(receive.ready());
    }
    const Child child{idler};
    must(host.admit(child).close());
    catch_up(host.worker);
    EXPECT_TRUE(told.take().empty());
  }
}

TEST_P(PeerDownHandler, HearsOfAPeerThatNobodyAcceptedAndCanTakeItsLastMessage) {
  Obituaries told;
  const Host host{on_lane()};
  told.subscribe(host.worker);
  Child child{[](const Channel& parent) {
    const Visitor visitor{parent};
    must(visitor.peer.flush());
    parent.tell("sent");
    parent.await_finish();
  }};
  host.invite(child);
  child.await("sent");
  child.kill();
  EXPECT_TRUE(succeeds(told.next(host.worker).first.receive(Tag{}, MutableBuffer{})));
}

TEST_P(PeerDownHandler, MayThrowOrDestroyItsWorker) {
  std::promise<void> destroyed;
  std::optional<Host> host{std::in_place, on_lane({{"log", "off"}})};
  Child first{idler};
  Child second{idler};
  const Endpoint to_first = host->admit(first);
  host->admit(second);
  host->worker.on_peer_down([&](const Endpoint& peer, const Error& /*cause*/) {
    if (peer == to_first) throw std::runtime_error("a fault in the application");
    host.reset();
    destroyed.set_value();
  });
  first.kill();
  EXPECT_TRUE(fails(to_first.closed(), Errc::peer_lost));
  Future<Message> other = host->worker.receive(Tag{1}, MutableBuffer{});
  const std::future<void> gone = destroyed.get_future();
  catch_up(host->worker);
  second.kill();
  EXPECT_TRUE(fails(other, Errc::closed));
  EXPECT_EQ(gone.wait_for(patience), std::future_status::ready);
}

TEST_P(PeerDownHandler, MayConnectInThePlaceOfTheLostPeer) {
  std::promise<Future<Endpoint>> replacement;
  const Host spare{on_lane({{"log", "off"}})};
  Host host{on_lane({{"max_connections", "1"}, {"log", "off"}})};
  Child child{idler};
  host.admit(child);
  host.worker.on_peer_down([&](const Endpoint& peer, const Error& /*cause*/) {
    if (peer == host.peer) replacement.set_value(host.worker.connect(spare.listener.address()));
  });
  std::future<Future<Endpoint>> connecting = replacement.get_future();
  child.kill();
  ASSERT_EQ(connecting.wait_for(patience), std::future_status::ready);
  EXPECT_TRUE(succeeds(connecting.get()));
  host.worker.on_peer_down(nullptr);
}

WEFT_ON_EVERY_LANE(PeerDownHandler);

}  // namespace
}  // namespace weft::test
