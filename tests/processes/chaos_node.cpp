// All of a node's traffic runs as coroutines on its worker. Its main thread answers commands from a few atomics.
#include "processes/chaos_node.hpp"

#include "processes/chaos_exchange.hpp"
#include "processes/holdings.hpp"

#include <atomic>
#include <bit>
#include <list>
#include <random>
#include <thread>

namespace weft::test {
namespace {

/// No message has the first. Every other tag is the seed of its message's pattern.
constexpr Tag chaos_never{0}, chaos_key{1};

/// It is never destroyed: every node ends abruptly.
class ChaosNode {
 public:
  explicit ChaosNode(ChaosPart part)
      : part_(std::move(part)),
        context_(part_.settings),
        worker_(context_, part_.number % 2 == 0 ? Mode::threaded : Mode::inline_progress),
        random_(part_.seed),
        clients_(part_.servers.size()) {
    for (const ChaosRequest request : {check_payload, grant_window, revoke_window})
      worker_.on_active_message(request, [this, request](const ActiveMessage& message) { answer(request, message); });
    worker_.on_peer_down([this](const Endpoint& /*peer*/, const Error& cause) {
      if (cause.code() == Errc::peer_lost) ++losses_;
    });
    if (part_.number < part_.servers.size()) {
      listener_ = worker_.listen(part_.servers[part_.number]);
      watch(worker_.run([this] { return accept_all(); }));
      watch(worker_.run([this] { return check_notes(); }));
    }
    for (std::size_t other = 0; other < part_.servers.size(); ++other) {
      if (other != part_.number) watch(worker_.run([this, other] { return keep_dialling(other); }));
    }
    if (part_.number % 2 == 0) return;
    std::thread{[this] {
      for (;;) worker_.progress(1s);
    }}.detach();
  }

  std::string obey(const std::string& command) {
    const auto await = [&](const std::function<bool()>& condition) {
      insist(comes_true(condition), "hang: " + command);
    };
    const auto number = [&] { return std::stoul(command.substr(command.find(' '))); };
    const auto named = [&]() -> Client& { return clients_.at(number()); };
    if (command == "go" || command == "pause") {
      is_dialling_ = command == "go";
    } else if (command.starts_with("works")) {
      await([&client = named(), before = named().exchanges.load()] { return client.exchanges > before; });
    } else if (command.starts_with("lost")) {
      await([&client = named()] { return !client.is_connected; });
      return std::to_string(named().ended_at);
    } else if (command.starts_with("weigh")) {
      await([this, wanted = number()] { return serving_ == wanted; });
      const Holdings held = holdings();
      return (::testing::Message() << memory_in_use() << ' ' << heap_in_use() << ' ' << address_space() << ' '
                                   << held.descriptors << ' ' << held.shared_mappings << ' ' << held.threads << ' '
                                   << accepted_.load() << ' ' << answered_.load())
          .GetString();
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
    Room(const Context& context, bool is_on_heap, std::size_t size)
        : heap(is_on_heap ? size : 0), region(is_on_heap ? context.register_memory(heap) : context.allocate(size)) {}
    Bytes heap;
    Region region;
  };

  /// What the server keeps for a client.
  struct Served {
    Served(Endpoint client, const Context& context, bool is_on_heap)
        : peer(std::move(client)), room(context, is_on_heap, chaos_words + 8 * chaos_streams) {}
    Endpoint peer;
    Room room;
    std::array<Grant, chaos_streams> grants;
    std::array<Key, chaos_streams> granted_keys;
  };

  static void watch(Future<void> task) {
    task.then([](const Result<void>& outcome) { insist(succeeds(outcome), "a task"); });
  }
  std::size_t below(std::size_t limit) { return random_() % limit; }

  Future<void> nap(std::chrono::microseconds duration) {
    Future<Message> nothing = worker_.receive(chaos_never, MutableBuffer{}).timeout(duration);
    const Result<Message> woken = co_await nothing.as_result();
    insist(fails(woken, Errc::timed_out), "a deadline");
  }

  // As a server.

  Future<void> accept_all() {
    for (;;) {
      Endpoint peer = co_await listener_.accept();
      watch(serve(std::move(peer)));
    }
  }

  Future<void> serve(Endpoint peer) {
    // Half of each kind, so that the number of clients alone decides what the server needs.
    const auto on_heap = std::ranges::count_if(served_, [](const Served& each) { return !each.room.heap.empty(); });
    const auto entry = served_.emplace(served_.end(), peer, context_, 2 * on_heap < std::ssize(served_));
    ++accepted_;
    ++serving_;
    const Key key = entry->room.region.key();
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
    --serving_;
  }

  void answer(ChaosRequest request, const ActiveMessage& message) {
    const auto what = read_as<Written>(message.header);
    const auto served = std::ranges::find(served_, message.source, &Served::peer);
    if (served == served_.end()) return;
    ++answered_;
    const auto confirm = [client = message.source, tag = Tag{what.seed}] { client.send(tag, ConstBuffer{}); };
    const std::size_t stream = what.offset / chaos_window;
    if (request == check_payload) {
      insist(holds(message.payload, what.seed), "an active message");
      confirm();
    } else if (request == grant_window) {
      served->grants.at(stream) = served->room.region.grant(what.offset, what.size, Access::write);
      served->granted_keys.at(stream) = served->grants.at(stream).key();
      message.source.send(Tag{what.seed}, served->granted_keys.at(stream));
    } else {
      watch(served->grants.at(stream).revoke().then(confirm));
    }
  }

  Future<void> echo(const Match& match) {
    const OwnedMessage message = co_await worker_.receive(match);
    insist(holds(message.bytes, message.tag.value), "a tagged message");
    ++answered_;
    fill(message.bytes, message.tag.value + 1);
    co_await message.source.send(message.tag, message.bytes);
  }

  Future<void> check_notes() {
    for (;;) {
      const Note note = co_await worker_.next_note();
      const auto written = read_as<Written>(note.bytes());
      const auto served = std::ranges::find(served_, note.source, &Served::peer);
      if (served == served_.end()) continue;
      const Slice there = served->room.region.slice(written.offset, written.size);
      insist(holds(there.bytes(), written.seed), "a put, when its note came");
      ++answered_;
      note.source.send(Tag{written.seed}, ConstBuffer{});
    }
  }

  // As a client.

  Future<void> keep_dialling(std::size_t other) {
    const std::string& address = part_.servers.at(other);
    const bool is_mortal = other >= chaos_survivors;
    Client& client = clients_.at(other);
    for (;;) {
      co_await nap(5ms);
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
    const std::size_t rounds =
        part_.longest_visit == 0 ? SIZE_MAX : part_.longest_visit >> below(std::bit_width(part_.longest_visit));
    std::vector<Future<void>> streams(chaos_streams);
    for (std::size_t index = 0; index < chaos_streams; ++index) streams[index] = stream(peer, client, index, rounds);
    co_await when_all(std::move(streams));
    co_await peer.close().timeout(patience);
    client.memory.reset();
  }

  Future<void> stream(const Endpoint& peer, Client& client, std::size_t index, std::size_t rounds) {
    const Room room{context_, below(2) == 0, 2 * chaos_window};
    Exchange exchange{context_, peer, room.region, *client.memory, client.memory->slice(chaos_words + 8 * index, 8)};
    for (std::size_t round = 0; round < rounds && is_dialling_; ++round) {
      const std::size_t size = 1 + below(chaos_window / 2 >> below(16));
      exchange.what = {index * chaos_window, size, random_() | 2U};
      fill(exchange.source().bytes(), exchange.what.seed);
      const auto kind = Exchange::kinds.at(below(Exchange::kinds.size()));
      Future<void> done = (exchange.*kind)();
      done.timeout(patience);
      co_await done;
      bytes_ += kind == &Exchange::by_atomics ? 0 : size;
      ++client.exchanges;
      if (part_.pause != 0us) co_await nap(part_.pause * below(200) / 100);
    }
  }

  ChaosPart part_;
  Context context_;
  Worker worker_;
  Listener listener_;
  std::mt19937_64 random_;
  std::list<Served> served_;
  std::vector<Client> clients_;
  std::atomic<std::size_t> serving_{0};
  std::atomic<std::uint64_t> accepted_{0};
  std::atomic<std::uint64_t> answered_{0};
  std::atomic<bool> is_dialling_{false};
  std::atomic<std::uint64_t> bytes_{0};
  std::atomic<std::uint64_t> losses_{0};
  std::atomic<std::uint64_t> refused_keys_{0};
  std::optional<Holdings> at_first_;
};

void play_chaos_node(const Channel& parent) {
  ChaosPart part{.settings = hear_settings(parent)};
  part.number = std::stoul(parent.hear());
  part.seed = std::stoull(parent.hear());
  part.longest_visit = std::stoul(parent.hear());
  part.pause = std::stol(parent.hear()) * 1us;
  for (std::string address; !(address = parent.hear()).empty();) part.servers.push_back(address);
  ChaosNode node{std::move(part)};
  while (const std::optional<std::string> command = parent.next_command()) parent.tell(node.obey(*command));
  exit_abruptly();
}

}  // namespace

ChaosChild::ChaosChild(const ChaosPart& part) : Child([](const Channel& parent) { play_chaos_node(parent); }) {
  tell_settings(*this, part.settings);
  tell(std::to_string(part.number));
  tell(std::to_string(part.seed));
  tell(std::to_string(part.longest_visit));
  tell(std::to_string(part.pause.count()));
  for (const std::string& address : part.servers) tell(address);
  tell("");
}

std::string ChaosChild::ask(const std::string& command) const {
  tell(command);
  return hear();
}

}  // namespace weft::test
