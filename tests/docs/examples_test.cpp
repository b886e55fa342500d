// Runs the manual's examples. Each case gives one the names that it takes for granted, and checks what its page says.
// The worker is connected to itself, so an example can show both sides.
#include "support/wait.hpp"

#include <weft/asio.hpp>

#include <gmock/gmock.h>
#include <sched.h>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <iostream>
#include <thread>

namespace weft::test {
namespace {

std::string text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

constexpr Tag key_tag{1};

class Manual : public ::testing::Test {
 protected:
  static void run(const std::function<Future<>()>& example) { must(example()); }

  const Context context;
  const Worker worker{context};
  const Listener own_listener = worker.listen();
  const Endpoint peer = must(worker.connect(own_listener.address()));

  const Region pool = context.allocate(1 << 20);
  const Region target = context.allocate(1 << 20);
  const RemoteRegion remote = context.import_key(target.key());
  const std::string bytes = "some bytes";
  std::string buffer = std::string(bytes.size(), ' ');
};

TEST(Readme, FirstLines) {
#include <README/top.inc>
  EXPECT_EQ(note.id(), 42U);
  EXPECT_EQ(text_of(inbox.slice(0, 5).bytes()), "hello");
}

TEST_F(Manual, WorkersAndModes) {
  const int core = ::sched_getcpu();
#include <guide/workers_and_modes.inc>
  EXPECT_EQ(must(pinned.run(::sched_getcpu)), core);
  EXPECT_NE(must(threaded.run(std::this_thread::get_id)), std::this_thread::get_id());
  EXPECT_EQ(must(driven.run(std::this_thread::get_id)), std::this_thread::get_id());
}

TEST_F(Manual, CoroutinesAndGcc12) {
  struct Request {
    std::string name;
    Endpoint peer;
  };
  const auto handle = [](const Request& request) { return request.peer.send(Tag{7}, request.name); };
  const std::string& name = bytes;
  run([&]() -> Future<> {
#include <guide/futures_and_errors_3.inc>
  });
  EXPECT_EQ(text_of(must(worker.receive(Tag{7})).bytes), name);
}

TEST_F(Manual, CancellingAndDeadlines) {
  int retries = 0;
  const auto retry = [&] { ++retries; };
#include <guide/cancelling_and_deadlines.inc>
  EXPECT_EQ(retries, 1);
}

TEST_F(Manual, Asio) {
  const Tag tag{7};
  boost::asio::io_context loop;
  const auto example = [&]() -> boost::asio::awaitable<void> {
#include <guide/futures_and_errors_2.inc>
  };
  boost::asio::co_spawn(loop, example(), [](const std::exception_ptr& thrown) { EXPECT_FALSE(thrown); });
  loop.run();
  EXPECT_EQ(text_of(must(worker.receive(tag)).bytes), bytes);
}

TEST_F(Manual, Connecting) {
  run([&]() -> Future<> {
#include <guide/connecting.inc>
    co_await server.send(Tag{7}, bytes);
    co_await client.receive(Tag{7}, buffer);
  });
  EXPECT_EQ(buffer, bytes);
}

TEST_F(Manual, NamesAndMetadata) {
  const Listener& listener = own_listener;
  const Region& region = target;
  run([&]() -> Future<> {
#include <guide/connecting_2.inc>
    co_await server.flush();
  });
  EXPECT_EQ(text_of(target.bytes().first(bytes.size())), bytes);
}

TEST_F(Manual, MemoryKeysAndGrants) {
  const std::size_t offset = 4096;
  const std::size_t size = bytes.size();
  run([&]() -> Future<> {
#include <guide/memory_keys_and_grants.inc>
    EXPECT_EQ(remote.size(), size);
    const Result<void> late = co_await peer.put(bytes, remote, {}, Completion::visible_at_target).as_result();
    EXPECT_EQ(late.error(), Errc::revoked);
  });
}

TEST_F(Manual, DescribingACache) {
  const std::uint64_t request_id = 42;
  std::ranges::fill(pool.bytes(), std::byte{1});
  run([&]() -> Future<> {
#include <caches/describing_a_cache.inc>
  });
  EXPECT_EQ(must(worker.next_note()).id(), request_id);
  EXPECT_EQ(std::ranges::count(pool.bytes(), std::byte{0}), pool.size() / 2);
}

TEST_F(Manual, Messages) {
  const std::string& payload = bytes;
  must(peer.send(Tag{8}, std::string_view{"another"}));
  run([&]() -> Future<> {
#include <guide/messages.inc>
    EXPECT_EQ(got.size, payload.size());
    EXPECT_EQ(text_of(any.bytes), "another");
  });
  EXPECT_EQ(buffer, payload);
}

TEST_F(Manual, ActiveMessages) {
  const std::string header = "a header and ";
  const std::string& payload = bytes;
  std::string seen;
  static std::function<void(std::span<const std::byte>, std::span<const std::byte>)> use;  // It is not captured.
  use = [&](std::span<const std::byte> first, std::span<const std::byte> second) {
    seen = text_of(first) + text_of(second);
    peer.send(Tag{7}, {});
  };
  run([&]() -> Future<> {
#include <guide/messages_2.inc>
    co_await worker.receive(Tag{7});
  });
  EXPECT_EQ(seen, header + payload);
}

TEST_F(Manual, PutsAndReads) {
  const std::size_t offset = 512 << 10;
  const std::uint64_t request_id = 42;
  const std::size_t page = 32 << 10;
  std::ranges::fill(pool.slice(9 * page, page).bytes(), std::byte{9});
  run([&]() -> Future<> {
#include <guide/puts_and_reads.inc>
  });
  EXPECT_EQ(must(worker.next_note()).id(), request_id);
  EXPECT_EQ(buffer, bytes);
  EXPECT_EQ(std::ranges::count(target.slice(7 * page, page).bytes(), std::byte{9}), page);
}

TEST_F(Manual, Atomics) {
  run([&]() -> Future<> {
#include <guide/puts_and_reads_2.inc>
    EXPECT_EQ(before, 5U);
  });
  EXPECT_EQ(must(peer.fetch_add(remote.slice(0, 8), 0)), 6U);
}

TEST_F(Manual, Errors) {
  Grant grant = target.grant(0, bytes.size(), Access::write);
  const RemoteRegion remote = context.import_key(grant.key());
  must(grant.revoke());
  int requests = 0;
  const auto ask_again = [&] { ++requests; };
#include <guide/futures_and_errors.inc>
  EXPECT_EQ(requests, 1);
}

}  // namespace
}  // namespace weft::test
