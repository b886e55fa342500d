// Bulk data on one tcp socket, to a reader that stalls or has gone.
#include "processes/party.hpp"

#include <csignal>

namespace weft::test {
namespace {

constexpr std::size_t bulk_send_size = 12 * MiB + 5;

Settings on_one_socket() { return {{"transports", "tcp"}, {"paths", "1"}, {"log", "off"}}; }

/// Offers memory, and tells whether it holds only the pattern for a seed that it hears, and zeroes.
constexpr auto offer_memory = [](const Channel& parent) {
  Visitor visitor{parent};
  const Region memory = visitor.memory(Memory::heap, bulk_send_size);
  tell_key(parent, visitor, memory.key());
  while (const auto seed = parent.next_command()) {
    catch_up(visitor.worker);
    const Bytes expected = pattern(bulk_send_size, std::stoull(*seed));
    const auto is_its_own = [](std::byte found, std::byte wanted) { return found == wanted || found == std::byte{}; };
    const bool is_clean = std::ranges::equal(memory.bytes(), expected, is_its_own);
    const bool is_whole = std::ranges::equal(memory.bytes(), expected);
    clear(memory.bytes());
    catch_up(visitor.worker);
    parent.tell(is_whole ? "whole" : is_clean ? "in part" : "foreign");
  }
};

std::string what_landed(const Child& child, std::uint64_t seed) {
  child.tell(std::to_string(seed));
  return child.hear();
}

TEST(TcpBulkSends, ArriveWholeAtAReaderThatStalls) {
  Host host{on_one_socket()};
  Child child{offer_memory};
  host.admit(child);
  const RemoteRegion target = hear_key(child, host);
  const Region source = host.filled(Memory::heap, bulk_send_size, 1);
  must(host.peer.put(source, target, {}, Completion::visible_at_target));
  for (std::uint64_t seed = 2; seed < 6; ++seed) {
    fill(source.bytes(), seed);
    child.stop();
    Future<> put = host.peer.put(source, target, {}, Completion::visible_at_target);
    EXPECT_FALSE(put.wait_for(10ms));
    child.resume();
    must(put);
    EXPECT_EQ(what_landed(child, seed), "whole");
  }
}

TEST(TcpBulkSends, ThatAreCancelledShowThePeerNothingOfWhatTheSourceHoldsLater) {
  Host host{on_one_socket()};
  Child child{offer_memory};
  host.admit(child);
  const RemoteRegion target = hear_key(child, host);
  const Region source = host.filled(Memory::allocated, bulk_send_size, 1);
  must(host.peer.put(source, target, {}, Completion::visible_at_target));
  EXPECT_EQ(what_landed(child, 1), "whole");
  child.stop();
  EXPECT_TRUE(fails(host.peer.put(source, target).timeout(20ms), Errc::timed_out));
  fill(source.bytes(), 2);
  child.resume();
  must(host.peer.flush());
  EXPECT_EQ(what_landed(child, 1), "in part");
}

TEST(TcpBulkSends, ToAPeerThatHasGoneRaiseNoSigpipe) {
  std::optional<Host> host{std::in_place, on_one_socket()};
  const Child child{[](const Channel& parent) {
    static_cast<void>(std::signal(SIGPIPE, SIG_DFL));
    Visitor visitor{parent, Mode::inline_progress};  // So that all writes are this thread's, which blocks no signal.
    const RemoteRegion target = hear_key(parent, visitor);
    const Region source = visitor.filled(Memory::heap, MiB, 1);
    must(visitor.peer.put(source, target, {}, Completion::visible_at_target));
    parent.tell("sent");
    parent.await("gone");
    std::vector<Future<>> puts(4);
    for (Future<>& put : puts) put = visitor.peer.put(source, target);
    for (Future<>& put : puts) EXPECT_TRUE(fails(put, {Errc::closed, Errc::peer_lost}));
  }};
  host->admit(child);
  {
    const Region memory = host->memory(Memory::heap, MiB);
    tell_key(child, *host, memory.key());
    child.await("sent");
  }
  host.reset();
  child.tell("gone");
}

}  // namespace
}  // namespace weft::test
