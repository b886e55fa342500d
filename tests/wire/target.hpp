// A worker with some memory and a good peer, for mock peers to try their luck on.
#pragma once

#include "actors/worker/peer.hpp"
#include "support/made_up_connection.hpp"
#include "support/pattern.hpp"
#include "support/wait.hpp"
#include "wire/mock_peer.hpp"

namespace weft::test {

inline detail::Handle handle_in(const Key& key) { return detail::decode_key(key).handle; }

class WireTarget : public ::testing::Test {
 protected:
  static constexpr std::size_t large = 256 * KiB;

  /// Runs `body` with a new mock on each lane.
  void on_each_lane(const std::function<void(MockPeer&)>& body) {
    {
      SCOPED_TRACE("over tcp");
      TcpMock mock{worker, mocks};
      body(mock);
    }
    SCOPED_TRACE("over shm");
    ShmMock mock{worker, mocks};
    body(mock);
  }

  /// `offend` ends that connection alone, and what waits on it is told who did what.
  void expect_cut_off(MockPeer& mock, const std::function<void()>& offend, const std::string& words) {
    SCOPED_TRACE(words);
    Future<Message> waiting = mock.endpoint.receive(Tag{999}, scratch);
    offend();
    const Result<Message> outcome = wait(waiting);
    EXPECT_TRUE(fails(outcome, Errc::protocol_error, words));
    EXPECT_TRUE(fails(outcome, Errc::protocol_error, MockPeer::name));
    EXPECT_TRUE(fails(mock.endpoint.closed(), Errc::protocol_error, words));
    EXPECT_TRUE(succeeds(bystander.send(Tag{998}, "still here")));
    EXPECT_TRUE(succeeds(worker.receive(Tag{998}, scratch)));
  }

  /// The first key that a mock gives out.
  RemoteSlice remote(std::size_t size) { return context.import_key(at_mock.key()).slice(0, size); }

  Wire scratch = filler(large);
  Wire heap_bytes = filler(large, 'h');
  Context context{{{"transports", "shm,tcp"}, {"max_unexpected", "16"}, {"eager_credit", "16 KiB"}}};
  Context mocks{{{"transports", "shm,tcp"}}};
  Region heap = context.register_memory(heap_bytes);
  Region pool = context.allocate(large);
  Region at_mock = mocks.allocate(large);
  Worker worker{context, Mode::inline_progress};
  Listener listener = worker.listen();
  Endpoint bystander = must(worker.connect(listener.address()));
};

}  // namespace weft::test
