// Fuzzes all that a connected peer can send to a real worker: frames, tcp's records, and shm's assists, letters and
// shared words. The first byte picks the lane and the settings. The rest is steps, of the peer or of the application.
#include <algorithm>
#include <list>

#include "fuzz/bare_mock.hpp"
#include "fuzz/target.hpp"
#include "transports/shm/copier.hpp"

namespace weft::fuzz {
namespace {

using namespace detail;
using test::filler;
using test::Wire;
using test::wire;

/// The first byte of a step.
enum class Step : std::uint8_t { frame, long_frame, again, to_lane, letter, poke, deafness, call, count };

/// The second byte of a call. The third picks a size, and the fourth a tag or a kind of memory.
enum class Call : std::uint8_t {
  receive,
  allocate,
  claim,
  note,
  handle,
  send,
  send_sync,
  send_active,
  put,
  put_list,
  read,
  add,
  flush,
  cancel,
  revoke,
  close,
  count
};
constexpr std::size_t largest = 160 * kib;
constexpr std::array<std::size_t, 6> sizes{0, 8, 100, 4 * kib, 20'000, largest};

/// Secrets cannot be guessed, so these, with an index after them, stand for a known handle and for its id.
constexpr std::uint64_t handle_mark = 0xCDAB, id_mark = 0xCEAB;
enum Known : std::uint8_t {
  heap_key,
  pool_key,
  read_key,
  grant_key,
  guess,
  their_key,
  pool_file,
  their_file,
  first_window
};

struct Memory {
  explicit Memory(const Settings& settings) : context(settings) {}

  Context context;
  Context theirs{{{"transports", "shm,tcp"}, {"max_unexpected", "16"}, {"eager_credit", "32 KiB"}}};
  Wire heap_bytes = filler(largest);
  Wire read_bytes = filler(256);
  Wire hidden_word = wire(random_value<std::uint64_t>());  // No input can hold it.
  Wire hidden_bytes = hidden_word;
  Region heap = context.register_memory(heap_bytes);
  Region pool = context.allocate(largest);
  Region read_only = context.register_memory(read_bytes, Access::read);
  Region hidden = context.register_memory(hidden_bytes);
  Region their_pool = theirs.allocate(largest);
};

Memory& memory_for(bool is_forced) {
  static Memory plain{{{"transports", "shm,tcp"}, {"log", "off"}, {"max_allocated_message", "1 MiB"}}};
  static Memory forced{{{"transports", "shm,tcp"},
                        {"log", "off"},
                        {"max_allocated_message", "64 KiB"},
                        {"max_unexpected", "16"},
                        {"eager_credit", "1 KiB"},
                        {"min_chunk", "4 KiB"},
                        {"packing", "never"},
                        {"rendezvous_threshold", "64"},
                        {"rendezvous_protocol", "direct"}}};
  return is_forced ? forced : plain;
}

/// libFuzzer overhears `memcmp` and `memmem`, and would put the word into its inputs.
bool holds(const Wire& bytes, const Wire& word) {
  return std::search(bytes.begin(), bytes.end(), word.begin(), word.end()) != bytes.end();
}

const RegionState& state_of(const Region& region) { return *RegionState::of(region.slice(0, 0).detail_region()); }

/// The application's side. It frees each buffer as soon as it may, so that a later touch is a sanitizer's report.
class Application {
 public:
  Application(Memory& memory, const Worker& worker, Endpoint peer)
      : grant(memory.pool.grant(64, 64, Access::write)), memory_(memory), worker_(worker), peer_(std::move(peer)) {
    worker.on_active_message(
        0, [](const ActiveMessage& message) { static_cast<void>(message.source.send_active(0, message.header)); });
  }

  void call(Call what, std::uint8_t amount, std::uint8_t choice) {
    const std::size_t size = sizes[amount % sizes.size()];
    const Tag tag{choice % 4U};
    const Match match = choice % 4 == 3 ? Match::any() : choice >= 128 ? Match{tag}.from(peer_) : Match{tag};
    const auto local = [&] { return ((choice & 4U) != 0 ? memory_.pool : memory_.heap).slice(0, size); };
    const auto buffer = [&] {
      return (choice & 4U) != 0 ? MutableBuffer{local()} : MutableBuffer{bytes_ = filler(size)};
    };
    const RemoteRegion remote = remote_region(static_cast<MemoryKind>(choice / 8 % memory_kinds));
    const Signal signal = choice % 4 == 0   ? Signal{}
                          : choice % 4 == 1 ? Signal::note(7)
                                            : Signal::add(remote.slice(0, 8), 1);
    switch (what) {
      case Call::receive:
        return track(worker_.receive(match, buffer()));
      case Call::allocate:
        return track(worker_.receive(match));
      case Call::claim:
        return track(worker_.claim(match));
      case Call::note:
        return track(worker_.next_note());
      case Call::handle:
        return worker_.on_active_header(1, [this, size](Bytes /*header*/, Claim claim) {
          if (size != 0) track(worker_.receive(std::move(claim), bytes_ = filler(size)));
        });
      case Call::send:
        return track(peer_.send(tag, buffer()));
      case Call::send_sync:
        return track(peer_.send_sync(tag, buffer()));
      case Call::send_active:
        return track(peer_.send_active(1, "header", buffer()));
      case Call::put:
        return track(peer_.put(buffer(), remote.slice(0, size), signal));
      case Call::put_list: {
        const std::array list{Element{local(), remote.slice(0, size)},
                              Element{memory_.heap.slice(8, 8), remote_region(MemoryKind::heap, 1).slice(0, 8)}};
        return track(peer_.put(list, signal, Completion::visible_at_target));
      }
      case Call::read:
        return track(peer_.read(buffer(), remote.slice(0, size), signal));
      case Call::add:
        return track(peer_.fetch_add(remote.slice(8, 8), 1));
      case Call::flush:
        return track(peer_.flush());
      case Call::cancel:
        if (!pending_.empty()) std::next(pending_.begin(), amount % std::ssize(pending_))->cancel();
        return;
      case Call::revoke:
        grant = {};
        return;
      default:
        return track(peer_.close());
    }
  }

  /// Says whether any future has yet to complete.
  bool tidy_up() {
    std::erase_if(pending_, [](const Pending& each) { return each.is_ready(); });
    return !pending_.empty();
  }

  Grant grant;

 private:
  struct Pending {
    Wire bytes;
    std::function<bool()> is_ready;
    std::function<void()> cancel;
  };

  template <class T>
  void track(Future<T> future) {
    const auto shared = std::make_shared<Future<T>>(std::move(future));
    pending_.push_back({std::move(bytes_), [shared] { return shared->ready(); }, [shared] { shared->cancel(); }});
    bytes_.clear();
  }

  /// A key says whatever the peer likes.
  [[nodiscard]] RemoteRegion remote_region(MemoryKind kind, std::uint32_t slots_further = 0) const {
    KeyFields fields = decode_key(memory_.their_pool.key());
    fields.location.kind = kind;
    fields.handle.slot += slots_further;
    return memory_.context.import_key(encode_key(fields));
  }

  Memory& memory_;
  const Worker& worker_;
  Endpoint peer_;
  Wire bytes_;  // For the operation that is being started.
  std::list<Pending> pending_;
};

class Play {
 public:
  explicit Play(std::uint8_t choice) : memory_(memory_for(choice / 3 % 2 != 0)) {
    worker_.emplace(memory_.context, Mode::inline_progress);
    if (choice % 3 == 0) mock_ = std::make_unique<BareMock>(*worker_, memory_.theirs);
    if (choice % 3 == 1) mock_ = std::make_unique<test::TcpMock>(*worker_, memory_.theirs);
    if (choice % 3 == 2) mock_ = std::make_unique<test::ShmMock>(*worker_, memory_.theirs);
    application_.emplace(memory_, *worker_, mock_->endpoint);
    const auto file_of = [](const Region& region) {
      const std::uint64_t id = state_of(region).file_id();
      return Handle{static_cast<std::uint32_t>(id), static_cast<std::uint32_t>(id >> 32U)};
    };
    for (const Key& key : {memory_.heap.key(), memory_.pool.key(), memory_.read_only.key(), application_->grant.key(),
                           memory_.hidden.key(), memory_.their_pool.key()}) {
      known_.push_back(decode_key(key).handle);
    }
    known_[guess].secret = known_[heap_key].secret;
    known_.insert(known_.end(), {file_of(memory_.pool), file_of(memory_.their_pool)});
  }

  void take(Bytes step) {
    std::array<std::uint8_t, 4> head{};
    copy_bytes(head.data(), step.data(), std::min(step.size(), head.size()));
    const auto kind = static_cast<Step>(head[0] % static_cast<unsigned>(Step::count));
    Wire body = with_handles(step.subspan(std::min<std::size_t>(step.size(), kind == Step::long_frame ? 2 : 1)));
    auto* shm_mock = dynamic_cast<test::ShmMock*>(mock_.get());
    switch (kind) {
      case Step::long_frame:
        body.resize(body.size() + head[1] * std::size_t{256});
        [[fallthrough]];
      case Step::frame:
        last_ = std::move(body);
        last_.resize(std::min(last_.size(), shm::max_frame));
        mock_->send(last_);
        break;
      case Step::again:
        for (unsigned count = head[1] % (last_.size() < kib ? 80U : 4U); count != 0; --count) mock_->send(last_);
        break;
      case Step::to_lane:
        if (body.size() <= shm::max_frame) mock_->send_to_lane(body);
        break;
      case Step::letter:
        if (shm_mock != nullptr) shm_mock->send_letter(body, head[0] >= 128 ? -1 : state_of(memory_.their_pool).file());
        break;
      case Step::poke:
        if (shm_mock != nullptr) poke(*shm_mock, body);
        break;
      case Step::deafness:
        is_deaf_ = !is_deaf_;
        break;
      default:
        application_->call(static_cast<Call>(head[1] % static_cast<unsigned>(Call::count)), head[2], head[3]);
    }
    for (unsigned turn = 0; turn < 100 && worker_->progress(); ++turn) listen();
    listen();
    application_->tidy_up();
  }

  void finish() {
    Future<void> closed = mock_->endpoint.closed();
    mock_.reset();
    for (const Clock::time_point limit = time_after(std::chrono::seconds{60}); !closed.ready(); worker_->progress())
      require(Clock::now() < limit, "the connection ends when the peer hangs up");
    worker_.reset();
    require(!application_->tidy_up(), "every future completes");
    require(memory_.read_bytes == filler(256) && holds(memory_.hidden_bytes, memory_.hidden_word),
            "a peer writes only where it may");
  }

 private:
  [[nodiscard]] Wire with_handles(Bytes bytes) const {
    Wire filled{bytes.begin(), bytes.end()};
    for (std::size_t at = 0; at + sizeof(std::uint64_t) <= bytes.size(); ++at) {
      std::uint16_t mark = 0;
      std::memcpy(&mark, &bytes[at], sizeof mark);
      if (mark != id_mark && (mark != handle_mark || at + sizeof(Handle) > bytes.size())) continue;
      const Handle& handle = known_[static_cast<std::size_t>(bytes[at + 2]) % known_.size()];
      put_bytes(&filled[at], bytes_of(handle).first(mark == id_mark ? sizeof handle.id() : sizeof handle));
    }
    return filled;
  }

  static void poke(test::ShmMock& mock, Bytes bytes) {
    std::uint8_t place = 0;
    std::uint64_t value = 0;
    if (!take_front(bytes, place) || !take_front(bytes, value)) return;
    shm::RingLink& link = *mock.link;
    if (place < shm::max_remote_copies) link.theirs().remote_copies[place].state = value;
    if (place == 16) link.incoming().slots_read = static_cast<std::uint32_t>(value);
    if (place == 17) link.incoming().data_read = value;
    if (place == 18) link.mine().entry_in_use = value;
    if (place == 19) link.mine().is_closed = static_cast<std::uint8_t>(value);
    if (place == 20) link.mine().armed = static_cast<std::uint32_t>(value);
    mock.wake_worker();
  }

  void listen() {
    if (is_deaf_) return;
    mock_->listen();
    auto* tcp_mock = dynamic_cast<test::TcpMock*>(mock_.get());
    for (const Wire& record : tcp_mock != nullptr ? std::exchange(tcp_mock->records, {}) : std::deque<Wire>{})
      check_not_hidden(record);
    for (const Wire& frame : std::exchange(mock_->frames, {})) {
      check_not_hidden(frame);
      learn_window<ReadyToSend>(frame);
      learn_window<ClearToSend>(frame);
      learn_window<Staged>(frame);
    }
  }

  template <class Frame>
  void learn_window(Bytes bytes) {
    if (Frame frame; take_front(bytes, frame) && frame.kind == Frame{}.kind && frame.window)
      known_.push_back(frame.window);
  }

  void check_not_hidden(const Wire& bytes) const {
    require(!holds(bytes, memory_.hidden_word), "a peer reads only what it may");
  }

  Memory& memory_;
  std::optional<Worker> worker_;
  std::optional<Application> application_;
  std::unique_ptr<test::MockPeer> mock_;
  std::vector<Handle> known_;
  Wire last_;
  bool is_deaf_ = false;
};

Handle known(unsigned index) { return {static_cast<std::uint32_t>(handle_mark | index << 16U), 1, 0}; }
std::uint64_t id_of(unsigned index) { return id_mark | index << 16U; }

template <class... Parts>
std::string step(Step kind, const Parts&... parts) {
  return text_of(wire(kind, parts...)).append(step_mark);
}
template <class... Parts>
std::string frame(const Parts&... parts) {
  return step(Step::frame, parts...);
}
/// `size` is an index into `sizes`.
std::string call(Call what, std::uint8_t size = 1, std::uint8_t choice = 0) {
  return step(Step::call, what, size, choice);
}

}  // namespace

void try_input(Bytes input) {
  std::uint8_t choice = 0;
  if (!take_front(input, choice)) return;
  Play play{choice};
  for (const Bytes each : steps_in(input, 64)) play.take(each);
  play.finish();
}

std::vector<std::string> seeds() {
  using Type = tcp::Record::Type;
  using Letter = shm::ControlMessage;
  constexpr std::uint64_t id = std::uint64_t{1} << 32U | 1U;  // The first that a worker gives out.
  constexpr std::uint8_t small = 2, large = 5, in_pool = 4, to_shared = 8, to_gpu = 16;
  const auto announce = [&](Space space, std::uint64_t tag, Handle window) {
    return frame(ReadyToSend{.space = space, .tag = tag, .size = 100, .send_id = id, .window = window});
  };
  const std::string fill =
      frame(Packed{.is_last = 1, .id = 5, .key = known(first_window)}, PackedExtent{0, 100}, filler(100)) +
      frame(Sent{.send_id = id, .window_id = id_of(first_window)});
  const std::string answers = frame(Answer{.id = id}) + frame(Answer{.id = id + 1});
  const std::string done = step(Step::to_lane, tcp::Record{.type = Type::done});
  const std::string file = step(Step::letter, Letter{Letter::Kind::file, id_of(their_file), {}});
  const std::string assisted =
      step(Step::poke, std::uint8_t{0}, shm::CopyState{.phase = shm::CopyState::over, .ticket = 1}.pack());
  const std::vector<std::string> plays{
      call(Call::receive) + frame(Eager{}, filler(8)) + step(Step::again, std::uint8_t{8}) + call(Call::allocate) +
          call(Call::claim),
      frame(Eager{.space = Space::active, .header_size = 4}, filler(12)) + call(Call::note) +
          frame(NotePart{.note_size = 40}, filler(8)) + frame(NotePart{.note_size = 40}, filler(32)),
      call(Call::receive, small) + announce(Space::tag, 0, {}) + fill,
      call(Call::allocate) + announce(Space::tag, 0, known(their_key)) + frame(PackedData{.id = id}, filler(100)),
      announce(Space::tag, 0, {}) + call(Call::receive, small, in_pool) + call(Call::cancel) +
          frame(Withdraw{.send_id = id}),
      announce(Space::active, 0, {}) + fill,
      call(Call::handle, small) + announce(Space::active, 1, {}) + fill,
      frame(ReadyToSend{.has_payload = 1, .size = 8, .send_id = id}, filler(8)) + call(Call::close) + frame(Close{}),
      call(Call::send, large, in_pool) + frame(ClearToSend{.send_id = id, .size = 100, .window = known(their_key)}) +
          answers + frame(Receipt{.protocol = Protocol::direct, .send_id = id}),
      call(Call::send_sync) + call(Call::cancel) + frame(Receipt{.fate = Receipt::Fate::withdrawn, .send_id = id}) +
          frame(Credit{.messages = 1, .bytes = 8}),
      call(Call::send_active, large) +
          frame(Packed{.kind = FrameKind::packed_read, .key = known(first_window)}, PackedExtent{8, 64}),
      step(Step::deafness) +
          frame(Packed{.kind = FrameKind::packed_read, .key = known(heap_key)}, PackedExtent{0, 60'000}) +
          step(Step::again, std::uint8_t{12}) + frame(Flush{}) + step(Step::deafness),
      frame(Packed{.key = known(grant_key)}, PackedExtent{8, 8}, filler(8)) + call(Call::revoke) +
          frame(Atomic{.key = known(pool_key), .operand = 1}) + frame(Atomic{.is_signal = 1, .key = known(read_key)}),
      frame(Staged{.extents = 1, .key = known(guess)}, PackedExtent{0, 8}, filler(8)),
      call(Call::put, 1, 2) + call(Call::flush) + answers,
      call(Call::put_list, small, 1) + call(Call::add) + answers,
      call(Call::read, 1, 1) + frame(PackedData{.id = id}, filler(8)) + answers,
      call(Call::read, small, to_gpu) + fill + answers + call(Call::put, large, to_gpu),
      call(Call::put, large, 2) + done + call(Call::read, small) +
          step(Step::to_lane, tcp::Record{.type = Type::data, .size = 100}, filler(100)) + done,
      step(Step::to_lane, tcp::Record{.type = Type::write, .extents = 1, .size = 16}, known(grant_key), Extent{0, 16},
           filler(8)) +
          call(Call::revoke) + step(Step::to_lane, filler(8)),
      step(Step::to_lane, tcp::Record{.type = Type::read, .extents = 1, .size = 16}, known(read_key), Extent{0, 16}) +
          step(Step::to_lane, tcp::Record{.type = Type::ping}) +
          step(Step::to_lane, tcp::Record{.type = Type::socket_closed, .size = 8}, tcp::SocketId{1, 0}),
      file + step(Step::to_lane, shm::CopyRequest{known(heap_key), id_of(their_file), 1, 0, Direction::read, 0, 0},
                  shm::CopyRequest::Piece{0, {0, 64}}),
      step(Step::letter, Letter{Letter::Kind::request, id_of(pool_file), known(pool_key)}) +
          call(Call::put, large, to_shared) + file + call(Call::add, 1, to_shared),
      call(Call::put, large, in_pool) + assisted + call(Call::read, large, in_pool) + assisted,
  };
  std::vector<std::string> inputs;
  for (const std::string& play : plays) {
    for (char choice = 0; choice < 6; ++choice) inputs.push_back(choice + play);
  }
  // libFuzzer makes no input much longer than its longest seed for a good while.
  for (std::size_t first = 0; first < plays.size(); first += 4) {
    std::string chain(1, static_cast<char>(first / 4));
    for (const std::string& play :
         std::span{plays}.subspan(first).first(std::min<std::size_t>(4, plays.size() - first)))
      chain += play;
    inputs.push_back(chain);
  }
  return inputs;
}

}  // namespace weft::fuzz
