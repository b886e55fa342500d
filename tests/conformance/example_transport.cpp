// The example transport joins two workers of one process that run on one thread. Its frames are the messages of a Unix
// socket, and its chunks are copied straight to and from the addresses in the peer's key table.
#include "conformance/example_transport.hpp"

#include <sys/socket.h>

#include <cerrno>

#include "transports/connect/registry.hpp"
#include "transports/local/link_negotiation.hpp"
#include "transports/local/unix_socket.hpp"

namespace weft::test {
namespace {

class ExampleLane final : public detail::Lane, public detail::FrameChannel, detail::Poller {
 public:
  ExampleLane(detail::EventLoop& event_loop, detail::local::PeerLink link)
      : Poller(event_loop), link_(std::move(link)) {
    capabilities_.name = "example";
    capabilities_.frame_route = "example frames";
    capabilities_.frame_cost = {1000, 1, 10};
    capabilities_.max_frame = capabilities_.packed_frame = max_frame;
    capabilities_.max_eager = max_frame / 2;
    capabilities_.max_segments = capabilities_.path_depth = 4;
    capabilities_.max_chunk = capabilities_.path_window = 64 * detail::kib;
    capabilities_.paths = {{.name = "this core", .rail = "memory", .min_chunk = 4 * detail::kib, .is_up = true}};
    for (const auto direction : {detail::Direction::write, detail::Direction::read})
      capabilities_.routes.push_back(
          {"example copy", direction, 0, detail::host_memory, detail::host_memory, {10, 0.1}});
  }

  void start(detail::LaneSink& sink) override {
    sink_ = &sink;
    activate();
  }
  void close() override {
    if (state_ != State::open) return;
    state_ = State::closing;
    activate();
  }

  std::byte* reserve(std::size_t size) override {
    if (!unsent_.empty()) {
      wants_room_ = true;
      return nullptr;
    }
    unsent_.resize(size);
    return unsent_.data();
  }
  std::uint64_t commit(detail::Urgency /*urgency*/) override {
    ++committed_;
    activate();
    return try_send() ? 0 : committed_;
  }

  void post(detail::Chunk& chunk) override {
    chunks_.push_back(chunk);
    activate();
  }
  bool abandon(detail::Chunk& chunk) override { return chunk.is_abandoned = true; }

 private:
  static constexpr std::size_t max_frame = 8 * detail::kib;
  enum class State : std::uint8_t { open, closing, closed };

  /// False if the socket is full. A frame for a peer that has gone counts as sent.
  bool try_send() {
    if (!detail::local::send_message(link_.socket(), unsent_) && errno == EAGAIN) return false;
    unsent_.clear();
    return true;
  }

  detail::ChunkStatus copy(detail::Chunk& chunk) const {
    if (chunk.is_abandoned || state_ != State::open) return detail::ChunkStatus::dropped;
    const auto view = link_.their_keys().view_of(chunk.key);
    chunk.range.for_each([&](const detail::Segment& segment) {
      if (chunk.refusal == detail::Refusal::none)
        chunk.refusal = view.check(access_for(chunk.direction), segment.offset, segment.size);
    });
    if (chunk.refusal != detail::Refusal::none) return detail::ChunkStatus::refused;
    chunk.range.for_each([&](const detail::Segment& segment) {
      auto* remote = reinterpret_cast<std::byte*>(view.address + segment.offset);  // NOLINT(performance-no-int-to-ptr)
      const bool is_write = chunk.direction == detail::Direction::write;
      std::memcpy(is_write ? remote : segment.local, is_write ? segment.local : remote, segment.size);
    });
    return detail::ChunkStatus::done;
  }

  bool poll() override {
    if (detail::Chunk* chunk = pop_front(chunks_)) {
      sink_->on_chunk(*chunk, copy(*chunk));
    } else if (state_ == State::closing) {
      state_ = State::closed;
      ::shutdown(link_.socket(), SHUT_WR);
      park();
      sink_->on_closed();
    } else if (state_ == State::closed) {
      return false;
    } else if (!unsent_.empty() && try_send()) {
      sink_->on_sent(committed_);
    } else if (unsent_.empty() && std::exchange(wants_room_, false)) {
      sink_->on_room();
    } else {
      return receive();
    }
    return true;
  }

  bool receive() {
    using Status = detail::local::Received::Status;
    const detail::local::Received received = detail::local::receive_message(link_.socket(), incoming_);
    if (received.status == Status::message) sink_->on_frame(std::span{incoming_}.first(received.size));
    if (received.status == Status::ended) {
      close();
      sink_->on_lost({Errc::peer_lost, "its socket has ended"});
    }
    return received.status != Status::empty;
  }

  WakeUp arm() override {
    watch_.await_readable();
    if (!unsent_.empty()) watch_.await_writable();
    return WakeUp::certain;
  }
  void on_socket() { activate(); }

  detail::local::PeerLink link_;
  detail::Watch watch_{loop(), link_.socket(), detail::Callback::to<&ExampleLane::on_socket>(this)};
  detail::LaneSink* sink_ = nullptr;
  State state_ = State::open;
  std::vector<std::byte> unsent_;
  std::array<std::byte, max_frame> incoming_{};
  std::uint64_t committed_ = 0;
  bool wants_room_ = false;
  detail::List<detail::Chunk> chunks_;
};

class ExampleNegotiation final : public detail::local::LinkNegotiation {
  using Section = detail::HandshakeSection;

 public:
  ExampleNegotiation(const detail::Environment& environment, const detail::PeerInfo& peer)
      : LinkNegotiation(environment, peer, /*shared_size=*/1) {
    may_decline(ExampleStep::start);
  }

  Section offer() override {
    may_decline(ExampleStep::offer);
    return LinkNegotiation::offer();
  }
  Section answer(const Section& offer) override {
    may_decline(ExampleStep::answer);
    return LinkNegotiation::answer(offer);
  }
  Section confirm(const Section& answer) override {
    may_decline(ExampleStep::confirm);
    LinkNegotiation::confirm(answer);
    if (!link().is_this_process()) Error{Errc::unreachable, "the peer is another process"}.raise();
    return {};
  }
  Section complete(const Section& confirmation) override {
    may_decline(ExampleStep::complete);
    return LinkNegotiation::complete(confirmation);
  }
  std::unique_ptr<detail::Lane> make_lane(std::unique_ptr<detail::Lane> /*tcp*/) override {
    return std::make_unique<ExampleLane>(environment_.loop, std::move(link()));
  }

 private:
  static void may_decline(ExampleStep step) {
    if (example_declines_at == step) Error{Errc::unreachable, "the test told it to decline"}.raise();
  }
};

class ExampleTransport final : public detail::Transport {
 public:
  ExampleTransport() noexcept : Transport({.name = "example", .role = Role::standalone, .is_host_local = true}) {}

  [[nodiscard]] detail::TransportSurvey survey(const detail::Config& /*config*/,
                                               const detail::HintTable& /*hints*/) const override {
    return {true, {"reaches the workers of this thread"}};
  }
  [[nodiscard]] std::unique_ptr<detail::Negotiation> negotiate(const detail::Environment& environment,
                                                               const detail::PeerInfo& peer) const override {
    return std::make_unique<ExampleNegotiation>(environment, peer);
  }
};

std::unique_ptr<detail::Transport> make_example_transport() { return std::make_unique<ExampleTransport>(); }

}  // namespace

void register_example_transport() { detail::register_transport(make_example_transport); }

}  // namespace weft::test
