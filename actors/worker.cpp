// The public Worker: each function hands over to the worker's core or to a protocol. Connections, counters and
// metadata have files of their own in worker/.
#include <weft/worker.hpp>

#include "actors/message/receive.hpp"
#include "actors/worker/peer.hpp"
#include "actors/worker/worker_core.hpp"

namespace weft {
namespace {

using detail::ActiveMessages;
using detail::WorkerCore;

template <class T>
[[gnu::cold, gnu::noinline]] Future<T> moved_from() {
  return Future<T>{detail::worker_moved_from()};
}

detail::TagFilter filter_of(const Match& match) noexcept {
  return {match.tag.value, match.mask, match.source ? &detail::Peer::of(match.source)->inbox() : nullptr};
}

void set_handler(WorkerCore& core, std::uint16_t id, ActiveMessages::Handler handler) {
  const bool is_set = handler.whole || handler.header;
  auto shared = is_set ? std::make_shared<const ActiveMessages::Handler>(std::move(handler)) : nullptr;
  core.call([&] {
    if (core.is_stopping()) return;
    core.messages.active_messages.set(id, std::move(shared));
    // A handler runs on the worker's thread, and before the frames that follow its message.
    core.executor->allow_loans(!core.messages.active_messages.has_handlers());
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

std::string Worker::name() const { return core_ ? core_->name : ""; }

[[gnu::flatten]] Future<Message> Worker::receive_buffer(const Match& match, const MutableBuffer& buffer) const {
  if (!core_) return moved_from<Message>();
  return dash_receive(core_->messages, filter_of(match), buffer,
                      [&] { return detail::receive(core_->messages, filter_of(match), match.source, buffer); });
}

Future<OwnedMessage> Worker::receive(const Match& match) const {
  return core_ ? receive_allocating(core_->messages, filter_of(match), match.source) : moved_from<OwnedMessage>();
}

// NOLINTNEXTLINE(cppcoreguidelines-rvalue-reference-param-not-moved): it is moved only if the arguments are good.
Future<Message> Worker::receive(Claim&& claim, MutableBuffer buffer) const {
  return core_ ? receive_claimed(core_->messages, claim, buffer) : moved_from<Message>();
}

Future<std::optional<Message>> Worker::probe(const Match& match) const {
  if (!core_) return moved_from<std::optional<Message>>();
  const auto core = core_;  // A continuation may destroy this worker.
  progress();               // Or a loop of probes would never see a message.
  return detail::probe(core->messages, filter_of(match), match.source);
}

Future<Claim> Worker::claim(const Match& match) const {
  return core_ ? detail::claim(core_->messages, filter_of(match), match.source) : moved_from<Claim>();
}

void Worker::on_active_message(std::uint16_t id, std::function<void(const ActiveMessage&)> handler) const {
  set_handler(checked(core_), id, {std::move(handler), nullptr});
}

void Worker::on_active_header(std::uint16_t id, std::function<void(std::span<const std::byte>, Claim)> handler) const {
  set_handler(checked(core_), id, {nullptr, std::move(handler)});
}

void Worker::on_peer_down(std::function<void(const Endpoint&, const Error&)> handler) const {
  WorkerCore& core = checked(core_);
  auto shared = handler ? std::make_shared<const decltype(handler)>(std::move(handler)) : nullptr;
  core.call([&] {
    if (core.is_stopping()) return;
    core.losses.has_peer_down_handler = shared != nullptr;
    detail::replace_handler(core.peer_down_handler, std::move(shared));
  });
}

Future<Note> Worker::next_note(const Endpoint& source) const {
  if (!core_) return moved_from<Note>();
  return detail::next_note(core_->messages, source ? &detail::Peer::of(source)->inbox() : nullptr, source);
}

bool Worker::progress() const {
  if (!core_ || !core_->is_inline) return false;
  const bool has_worked = core_->executor->turn() == detail::Executor::Outcome::worked;
  return (detail::ThisThread::has_continuations() && detail::ThisThread::run_continuations()) || has_worked;
}

bool Worker::progress(std::chrono::nanoseconds timeout) const {
  if (!core_ || !core_->is_inline || detail::ThisThread::is_held()) return false;
  const auto core = core_;  // A continuation may destroy this worker.
  return core->executor->wait_for_work(detail::time_after(timeout));
}

int Worker::descriptor() const { return checked(core_).foreign_loop().descriptor(); }

void Worker::arm() const {
  const auto core = core_;  // A continuation may destroy this worker.
  checked(core).foreign_loop().arm();
}

Metrics Worker::metrics() const {
  Metrics metrics;
  checked(core_).inspect([&] { metrics = core_->snapshot(); });
  return metrics;
}

}  // namespace weft
