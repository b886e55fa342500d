// The public Worker: each function hands over to the worker's core or to a protocol.
#include <weft/worker.hpp>

#include "actors/message/receive.hpp"
#include "actors/worker/connections.hpp"
#include "actors/worker/inspect.hpp"
#include "actors/worker/metadata.hpp"
#include "actors/worker/peer.hpp"
#include "actors/worker/worker_core.hpp"
#include "engine/runtime/waiter.hpp"

namespace weft {
namespace {

using detail::ActiveMessages;
using detail::WorkerCore;

[[gnu::cold]] Error moved_from() { return detail::make_error(Errc::invalid_argument, "the worker was moved from"); }

[[gnu::cold, gnu::noinline]] Future<Message> refuse_moved_from() { return Future<Message>{moved_from()}; }

WorkerCore& checked(const std::shared_ptr<WorkerCore>& core) {
  if (!core) moved_from().raise();
  return *core;
}

detail::TagFilter filter_of(const Match& match) noexcept {
  return {match.tag.value, match.mask, match.source ? &detail::Peer::of(match.source)->inbox() : nullptr};
}

/// Completes when the worker gets to it, so that its continuation runs there.
class Turn final : public detail::Operation<void> {
 public:
  explicit Turn(detail::Executor& executor) noexcept : Operation(executor) {}
  void request() { executor_.submit(*this); }

 private:
  void start() override { finish(); }
  void stop(Errc /*reason*/) override {}
  [[nodiscard]] std::string describe() const override { return "run"; }
};

void set_handler(WorkerCore& core, std::uint16_t id, ActiveMessages::Handler handler) {
  const bool is_set = handler.whole || handler.header;
  auto shared = is_set ? std::make_shared<const ActiveMessages::Handler>(std::move(handler)) : nullptr;
  core.call([&] {
    if (!core.is_stopping()) core.messages.active_messages().set(id, std::move(shared));
  });
}

}  // namespace

Worker::Worker(const Context& context, const WorkerOptions& options) {
  detail::checked(detail::Internals::core(context));
  core_ = WorkerCore::start(detail::Internals::core(context), options);
}

Worker& Worker::operator=(Worker&& other) noexcept {
  Worker taken{std::move(other)};
  core_.swap(taken.core_);
  return *this;
}

Worker::~Worker() {
  // Continuations that run meanwhile may still use this worker, and get a clean error.
  if (core_) WorkerCore::stop(core_);
}

Listener Worker::listen(std::string_view address) const { return detail::listen(checked(core_), address); }

Future<Endpoint> Worker::connect(std::string_view address) const {
  return core_ ? detail::connect(*core_, address) : Future<Endpoint>{moved_from()};
}

Future<Endpoint> Worker::connect(const Metadata& metadata) const {
  return core_ ? detail::connect(*core_, metadata) : Future<Endpoint>{moved_from()};
}

std::string Worker::name() const { return core_ ? core_->name : ""; }

std::vector<std::byte> Worker::metadata(const Listener& listener, const NamedKeys& keys, ConstBuffer data) const {
  return metadata(detail::address_of(listener, checked(core_)), keys, data);
}

std::vector<std::byte> Worker::metadata(std::string_view address, const NamedKeys& keys, ConstBuffer data) const {
  const WorkerCore& core = checked(core_);
  return detail::encode_metadata(core.name, core.domain.id, address, keys, data);
}

[[gnu::flatten]] Future<Message> Worker::receive_buffer(const Match& match, const MutableBuffer& buffer) const {
  if (!core_) return refuse_moved_from();
  return dash_receive(core_->messages, filter_of(match), buffer,
                      [&] { return detail::receive(core_->messages, filter_of(match), match.source, buffer); });
}

Future<OwnedMessage> Worker::receive(const Match& match) const {
  return core_ ? receive_allocating(core_->messages, filter_of(match), match.source)
               : Future<OwnedMessage>{moved_from()};
}

// NOLINTNEXTLINE(cppcoreguidelines-rvalue-reference-param-not-moved): it is moved only if the arguments are good.
Future<Message> Worker::receive(Claim&& claim, MutableBuffer buffer) const {
  return core_ ? receive_claimed(core_->messages, claim, buffer) : Future<Message>{moved_from()};
}

Future<std::optional<Message>> Worker::probe(const Match& match) const {
  if (!core_) return Future<std::optional<Message>>{moved_from()};
  const auto core = core_;  // A continuation may destroy this worker.
  progress();               // Or a loop of probes would never see a message.
  return detail::probe(core->messages, filter_of(match), match.source);
}

Future<Claim> Worker::claim(const Match& match) const {
  return core_ ? detail::claim(core_->messages, filter_of(match), match.source) : Future<Claim>{moved_from()};
}

void Worker::on_active_message(std::uint16_t id, std::function<void(const ActiveMessage&)> handler) const {
  set_handler(checked(core_), id, {std::move(handler), nullptr});
}

void Worker::on_active_header(std::uint16_t id, std::function<void(std::span<const std::byte>, Claim)> handler) const {
  set_handler(checked(core_), id, {nullptr, std::move(handler)});
}

void Worker::on_peer_down(std::function<void(const Endpoint&, const Error&)> handler) const {
  WorkerCore& core = checked(core_);
  core.call([&] {
    if (!core.is_stopping()) core.peer_down.set(std::move(handler));
  });
}

Future<Note> Worker::next_note() const {
  return core_ ? detail::next_note(core_->messages) : Future<Note>{moved_from()};
}

Future<std::uint64_t> Worker::wait_counter(const Slice& counter, std::uint64_t target) const {
  return core_ ? detail::wait_counter(*core_, counter, target) : Future<std::uint64_t>{moved_from()};
}

Future<void> Worker::prepare_turn() const { return Future<void>{new Turn{*checked(core_).executor}}; }

void Worker::request_turn(detail::StateBase* state) { static_cast<Turn*>(state)->request(); }

bool Worker::progress() const {
  if (!core_ || !core_->is_inline) return false;
  const bool has_worked = core_->executor->turn() == detail::Executor::Outcome::worked;
  return (detail::ThisThread::has_continuations() && detail::ThisThread::run_continuations()) || has_worked;
}

bool Worker::progress(std::chrono::nanoseconds timeout) const {
  if (!core_ || !core_->is_inline || detail::ThisThread::is_held()) return false;
  const auto core = core_;  // A continuation may destroy this worker.
  return detail::Waiter::wait_for_work(*core->executor, detail::time_after(timeout));
}

Metrics Worker::metrics() const {
  Metrics metrics;
  inspect(checked(core_), [&] { metrics = core_->snapshot(); });
  return metrics;
}

}  // namespace weft
