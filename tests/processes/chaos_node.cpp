// All of a node's traffic runs as coroutines on its worker. Its main thread answers commands from a few atomics.
#include "processes/chaos_node.hpp"

#include "processes/holdings.hpp"

#include <atomic>
#include <cstring>
#include <list>
#include <random>
#include <thread>

namespace weft::test {
namespace {

/// A connection carries several streams at once, each in a window of its own in one region at the server.
constexpr std::size_t chaos_streams = 3;
constexpr std::size_t chaos_window = 512 * KiB;
constexpr std::size_t chaos_words = chaos_streams * chaos_window;  // Where the streams' counters lie.
/// No message has the first. Every other tag is the seed of its message's pattern.
constexpr Tag chaos_never{0}, chaos_key{1};

/// What a put's note says has been written.
struct Written {
  std::uint64_t offset;
  std::uint64_t size;
  std::uint64_t seed;
};

/// A node may be killed at any moment, so it must not keep a fault for later.
void insist(const ::testing::AssertionResult& result, std::string_view what) {
  if (result) return;
  ADD_FAILURE() << what << ": " << result.message();
  exit_abruptly();
}
void insist(bool is_so, std::string_view what) { insist(::testing::AssertionResult{is_so}, what); }

template <class Value>
Value read_as(std::span<const std::byte> bytes) {
  Value value{};
  insist(bytes.size() == sizeof value, "a header or note has its size");
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

/// The steps of a stream. Each moves the pattern for `what.seed` from the first half of `local` and checks it.
struct Exchange {
  Endpoint peer;
  const Region& local;
  RemoteRegion remote;
  RemoteSlice word;
  std::uint64_t count = 0;  ///< What the word must hold.
  Written what{};

  [[nodiscard]] Slice source() const { return local.slice(0, what.size); }
  [[nodiscard]] Slice room() const { return local.slice(chaos_window, what.size); }

  [[nodiscard]] Future<void> by_tag() const {
    Future<Message> reply = peer.receive(Tag{what.seed}, room());
    Future<void> sent = peer.send(Tag{what.seed}, source());
    const auto [message, nothing] = co_await when_all(std::move(reply), std::move(sent));
    insist(message.size == what.size, "the size of a reply");
    insist(holds(room().bytes(), what.seed + 1), "a reply");
  }

  [[nodiscard]] Future<void> by_active_message() const {
    Future<Message> reply = peer.receive(Tag{what.seed}, MutableBuffer{});
    Future<void> sent = peer.send_active(1, {&what.seed, sizeof what.seed}, source());
    co_await when_all(std::move(reply), std::move(sent));
  }

  [[nodiscard]] Future<void> by_put_and_read() const {
    const RemoteSlice there = remote.slice(what.offset, what.size);
    Future<Message> reply = peer.receive(Tag{what.seed}, MutableBuffer{});
    Future<void> put = peer.put(source(), there, Signal::note({&what, sizeof what}));
    co_await when_all(std::move(reply), std::move(put));
    Future<void> read = peer.read(room(), there);
    co_await read;
    insist(holds(room().bytes(), what.seed), "a read");
  }

  Future<void> by_lists() {
    // Pieces go to every other place, last first.
    const std::size_t piece = 1 + what.size / (1 + what.seed % 300);
    std::vector<Element> out;
    std::vector<Element> back;
    for (std::size_t at = 0; at < what.size; at += piece) {
      const std::size_t size = std::min(piece, what.size - at);
      const RemoteSlice there = remote.slice(what.offset + 2 * (what.size - at - size), size);
      out.emplace_back(local.slice(at, size), there);
      back.emplace_back(local.slice(chaos_window + at, size), there);
    }
    Future<void> put = peer.put(out, Signal::add(word));
    ++count;
    co_await when_all(std::move(put), peer.flush());
    co_await peer.read(back);
    insist(holds(room().bytes(), what.seed), "a list, put and read back");
  }

  Future<void> by_atomics() {
    const std::uint64_t added_to = co_await peer.fetch_add(word, what.size);
    const std::uint64_t replaced = co_await peer.compare_swap(word, count + what.size, what.seed / 2);
    insist(added_to == count && replaced == count + what.size, "the value before an atomic");
    count = what.seed / 2;
  }
};

/// It is never destroyed: every node ends abruptly.
class ChaosNode {
 public:
  ChaosNode(const Settings& settings, std::size_t number, std::uint64_t seed, std::vector<std::string> addresses)
      : context_(settings),
        worker_(context_, number % 2 == 0 ? Mode::threaded : Mode::inline_progress),
        random_(seed),
        addresses_(std::move(addresses)) {
    worker_.on_active_message(1, [](const ActiveMessage& message) {
      const auto pattern_seed = read_as<std::uint64_t>(message.header);
      insist(holds(message.payload, pattern_seed), "an active message");
      message.source.send(Tag{pattern_seed}, ConstBuffer{});
    });
    worker_.on_peer_down([this](const Endpoint& /*peer*/, const Error& cause) {
      if (cause.code() == Errc::peer_lost) ++losses_;
    });
    listener_ = worker_.listen(addresses_.at(number));
    worker_.run([this, number] {
      watch(accept_all());
      watch(check_notes());
      for (std::size_t other = 0; other < chaos_nodes; ++other) {
        if (other != number) watch(keep_dialling(other));
      }
    });
    if (number % 2 == 0) return;
    std::thread{[this] {
      for (;;) worker_.progress(1s);
    }}.detach();
  }

  std::string obey(const std::string& command) {
    const auto await = [&](const std::function<bool()>& condition) {
      insist(comes_true(condition), "hang: " + command);
    };
    const auto named = [&]() -> Client& { return clients_.at(std::stoul(command.substr(command.find(' ')))); };
    if (command == "go" || command == "pause") {
      is_dialling_ = command == "go";
    } else if (command.starts_with("works")) {
      await([&client = named(), before = named().exchanges.load()] { return client.exchanges > before; });
    } else if (command.starts_with("lost")) {
      await([&client = named()] { return !client.is_connected; });
      return std::to_string(named().ended_at);
    } else if (command == "rest") {
      if (!at_first_) at_first_ = holdings();
      const bool is_at_rest = comes_true([&] { return holdings() == *at_first_; });
      insist(::testing::AssertionResult{is_at_rest} << holdings() << "; at first, " << *at_first_, "left behind");
      return std::to_string(memory_in_use());
    } else {
      std::uint64_t exchanges = 0;
      for (const Client& client : clients_) exchanges += client.exchanges;
      return (::testing::Message() << exchanges << " exchanges of " << bytes_ / MiB << " MiB checked, "
                                   << losses_.load() << " endpoints lost, " << refused_keys_.load()
                                   << " old keys refused, " << holdings())
          .GetString();
    }
    return "done";
  }

 private:
  struct Client {
    std::atomic<bool> is_connected{false};
    std::atomic<std::int64_t> ended_at{0};
    std::atomic<std::uint64_t> exchanges{0};
    std::optional<RemoteRegion> memory;  // Of a visit that has not ended well.
  };

  /// Memory of either kind.
  struct Room {
    Room(ChaosNode& node, std::size_t size)
        : heap(node.below(2) * size),
          region(heap.empty() ? node.context_.allocate(size) : node.context_.register_memory(heap)) {}
    Bytes heap;
    Region region;
  };

  static void watch(Future<void> task) {
    task.then([](const Result<void>& outcome) { insist(succeeds(outcome), "a task"); });
  }
  std::size_t below(std::size_t limit) { return random_() % limit; }

  // As a server.

  Future<void> accept_all() {
    for (;;) {
      Endpoint peer = co_await listener_.accept();
      watch(serve(std::move(peer)));
    }
  }

  Future<void> serve(Endpoint peer) {
    const Room room{*this, chaos_words + 8 * chaos_streams};
    const auto entry = served_.emplace(served_.end(), peer, room.region.bytes());
    const Key key = room.region.key();
    const Match anything = Match::any().from(peer);
    Result<void> outcome = co_await peer.send(chaos_key, key).as_result();
    while (outcome) outcome = co_await echo(anything).as_result();
    insist(fails(outcome, {Errc::peer_lost, Errc::closed}, peer.name()), "the end of a client");
    // Messages that had arrived stay until they are received.
    static_cast<void>(co_await peer.closed().timeout(patience).as_result());
    for (bool is_more = true; is_more;) {
      const Result<OwnedMessage> last = co_await worker_.receive(anything).as_result();
      is_more = static_cast<bool>(last);
    }
    served_.erase(entry);
  }

  Future<void> echo(const Match& match) {
    const OwnedMessage message = co_await worker_.receive(match);
    insist(holds(message.bytes, message.tag.value), "a tagged message");
    fill(message.bytes, message.tag.value + 1);
    co_await message.source.send(message.tag, message.bytes);
  }

  Future<void> check_notes() {
    for (;;) {
      const Note note = co_await worker_.next_note();
      const auto written = read_as<Written>(note.bytes());
      for (const auto& [peer, bytes] : served_) {
        if (peer != note.source) continue;
        insist(holds(bytes.subspan(written.offset, written.size), written.seed), "a put, when its note came");
        peer.send(Tag{written.seed}, ConstBuffer{});
      }
    }
  }

  // As a client.

  Future<void> keep_dialling(std::size_t other) {
    const std::string& address = addresses_.at(other);
    const bool is_mortal = other >= chaos_survivors;
    Client& client = clients_.at(other);
    for (;;) {
      Future<Message> nap = worker_.receive(chaos_never, MutableBuffer{}).timeout(5ms);
      const Result<Message> woken = co_await nap.as_result();
      insist(fails(woken, Errc::timed_out), "a deadline");
      if (!is_dialling_) continue;
      const Result<Endpoint> peer = co_await worker_.connect(address).as_result();
      if (!peer) {
        const auto is_refused = fails(peer, {Errc::connection_refused, Errc::unreachable, Errc::peer_lost}, address);
        insist(is_mortal ? is_refused : succeeds(peer), "a connect");
        continue;
      }
      client.is_connected = true;
      const Result<void> outcome = co_await visit(*peer, client).as_result();
      client.ended_at = std::chrono::steady_clock::now().time_since_epoch() / 1ns;
      client.is_connected = false;
      if (!outcome) insist(is_mortal ? fails(outcome, Errc::peer_lost, address) : succeeds(outcome), "a visit");
    }
  }

  Future<void> visit(const Endpoint& peer, Client& client) {
    Bytes key(Key::max_size);
    const Message greeting = co_await peer.receive(chaos_key, key).timeout(patience);
    key.resize(greeting.size);
    if (client.memory) {
      Future<std::uint64_t> stale = peer.fetch_add(client.memory->slice(0, 8), 1);
      const Result<std::uint64_t> outcome = co_await stale.as_result();
      insist(fails(outcome, Errc::wrong_peer), "a key from the peer's last life");
      ++refused_keys_;
    }
    client.memory = context_.import_key(key);
    // Some visits are short, so that kills also meet connections that are opening and closing.
    const std::size_t rounds = std::size_t{2} << below(9);
    std::vector<Future<void>> streams(chaos_streams);
    for (std::size_t index = 0; index < chaos_streams; ++index) streams[index] = stream(peer, client, index, rounds);
    co_await when_all(std::move(streams));
    co_await peer.close().timeout(patience);
    client.memory.reset();
  }

  Future<void> stream(const Endpoint& peer, Client& client, std::size_t index, std::size_t rounds) {
    const Room room{*this, 2 * chaos_window};
    Exchange exchange{peer, room.region, *client.memory, client.memory->slice(chaos_words + 8 * index, 8)};
    for (std::size_t round = 0; round < rounds && is_dialling_; ++round) {
      const std::size_t size = 1 + below(chaos_window / 2 >> below(16));
      exchange.what = {index * chaos_window, size, random_() | 2U};
      fill(exchange.source().bytes(), exchange.what.seed);
      const std::size_t kind = below(5);
      Future<void> done = kind == 0   ? exchange.by_tag()
                          : kind == 1 ? exchange.by_active_message()
                          : kind == 2 ? exchange.by_put_and_read()
                          : kind == 3 ? exchange.by_lists()
                                      : exchange.by_atomics();
      done.timeout(patience);
      co_await done;
      bytes_ += kind == 4 ? 0 : size;
      ++client.exchanges;
    }
  }

  Context context_;
  Worker worker_;
  Listener listener_;
  std::mt19937_64 random_;
  std::vector<std::string> addresses_;
  std::list<std::pair<Endpoint, std::span<std::byte>>> served_;
  std::array<Client, chaos_nodes> clients_;
  std::atomic<bool> is_dialling_{false};
  std::atomic<std::uint64_t> bytes_{0};
  std::atomic<std::uint64_t> losses_{0};
  std::atomic<std::uint64_t> refused_keys_{0};
  std::optional<Holdings> at_first_;
};

}  // namespace

void play_chaos_node(const Channel& parent) {
  const Settings settings = hear_settings(parent);
  const std::size_t number = std::stoul(parent.hear());
  const std::uint64_t seed = std::stoull(parent.hear());
  std::vector<std::string> addresses(chaos_nodes);
  for (std::string& address : addresses) address = parent.hear();
  ChaosNode node{settings, number, seed, std::move(addresses)};
  while (const std::optional<std::string> command = parent.next_command()) parent.tell(node.obey(*command));
  exit_abruptly();
}

}  // namespace weft::test
