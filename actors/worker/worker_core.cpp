// Starting and stopping a worker, and keeping its peers.
#include "actors/worker/worker_core.hpp"

#include <sched.h>
#include <unistd.h>

#include "actors/metrics/tracer.hpp"
#include "actors/worker/peer.hpp"
#include "engine/observe/log.hpp"

namespace weft::detail {
namespace {
/// This is longer than a closing lane lingers. A stop that takes longer is waiting for a peer that was suspended in the
/// middle of a copy, and may never end.
constexpr std::chrono::milliseconds longest_stop{1500};

/// Containers may share a host's name and a process id, so only the random part makes it unique.
std::string default_name() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  return concat(printable(host.data()), "-", ::getpid(), "-", random_value<std::uint64_t>() >> 16U);
}

std::string checked_name(const std::string& name) {
  constexpr std::size_t longest = 255;
  if (name.size() > longest)
    make_error(Errc::invalid_argument, "the worker's name has ", name.size(), " bytes, and may have ", longest).raise();
  if (printable(name) == name) return name;
  make_error(Errc::invalid_argument, "the worker's name \"", printable(name),
             "\" has a control character, or is not UTF-8")
      .raise();
}

/// Waiting for it drives the worker.
class Stopped final : public State<void> {
 public:
  explicit Stopped(Executor& executor) noexcept : executor_(executor) {}

 private:
  void interrupt(Errc /*reason*/, Clock::time_point /*when*/) override {}
  Executor* driver() noexcept override { return &executor_; }
  [[nodiscard]] bool has_fixed_driver() const noexcept override { return true; }
  Executor& executor_;
};
}  // namespace

Error WorkerCore::destroyed() { return make_error(Errc::closed, "the worker was destroyed"); }

Error worker_moved_from() { return make_error(Errc::invalid_argument, "the worker was moved from"); }

WorkerCore::WorkerCore(std::shared_ptr<ContextCore> shared, const WorkerOptions& options)
    : context(std::move(shared)),
      config(context->config),
      domain(*context->domain),
      name(options.name.empty() ? default_name() : checked_name(options.name)),
      is_inline(options.mode == Mode::inline_progress),
      executor(Executor::open(is_inline, options.spin.value_or(config.spin))),
      tracer(Tracer::make(context->trace.get(), loop())),
      losses(options.on_peer_loss, messages),
      counters_(std::make_unique<CounterWatch>(loop(), domain.keys, context->transports.has_silent_atomics())),
      stopped_(Ref<State<void>>::adopt(new Stopped{*executor})) {
  loop().on_breakdown([this](const Error& cause) { cut_all_peers(cause); });
  transports_ = context->transports.open_worker(loop());
  if (context->gpu_support != nullptr)
    gpu_ = context->gpu_support->open_queue(loop(), config, Callback::to<&WorkerCore::close_if_stopped>(this));
}

WorkerCore::~WorkerCore() {
  peers_.clear_and_dispose(std::default_delete<Peer>{});
  if (!stopped_->ready()) stopped_->succeed();  // It never started.
}

std::shared_ptr<WorkerCore> WorkerCore::start(std::shared_ptr<ContextCore> context, const WorkerOptions& options) {
  auto core = std::make_shared<WorkerCore>(std::move(context), options);
  if (!core->is_inline) core->launch_thread(options.cpu);
  if (core->context->trace)
    log(core->config, LogLevel::info, "a worker traces its operations to ", core->context->trace->path());
  return core;
}

void WorkerCore::launch_thread(std::optional<int> cpu) {
  executor->disown();
  thread_ = start_thread("weft-worker", [core = shared_from_this()] { core->executor->serve(*core->stopped_); });
  if (!cpu) return;
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  if (*cpu >= 0 && *cpu < CPU_SETSIZE) CPU_SET(static_cast<unsigned>(*cpu), &cpus);
  if (::pthread_setaffinity_np(thread_.native_handle(), sizeof cpus, &cpus) == 0) return;
  stop(shared_from_this());
  make_error(Errc::invalid_argument, "cannot pin the worker to CPU ", *cpu,
             ": there is no such CPU, or this process may not use it")
      .raise();
}

void WorkerCore::stop(std::shared_ptr<WorkerCore> core) noexcept {
  when_safe([core = std::move(core)] {
    run_after_earlier_posts(*core->executor,
                            [self = core.get()] { self->executor->at_home([self] { self->begin_stopping(); }); });
    const bool has_stopped = core->stopped_->drive_until(time_after(longest_stop));
    if (core->thread_.joinable()) {
      if (has_stopped && core->thread_.get_id() != std::this_thread::get_id()) return core->thread_.join();
      return core->thread_.detach();
    }
    // The operations that are left complete when the peer goes on or dies. Nobody else will drive them.
    const auto drive = [core] { core->stopped_->drive_until(Clock::time_point::max()); };
    if (!has_stopped && !attempt([&] { start_thread("weft-closer", drive).detach(); })) drive();
  });
}

void WorkerCore::begin_stopping() {
  const Error cause = destroyed();
  executor->allow_loans(false);
  messages.stop(cause);
  while (StopListener* listener = pop_front(stop_listeners)) listener->on_worker_stop();

  gone_unaccepted_.clear();
  replace_handler(peer_down_handler, {});
  counters_.reset();

  for (Peer& peer : peers_) peer.lifecycle().cut(cause);
  close_if_stopped();
}

void WorkerCore::cut_all_peers(const Error& cause) {
  const Error named = make_error(code_of(cause), "the worker failed, and ended all its connections: ", cause.message());
  const bool has_peers = std::ranges::any_of(peers_, [](const Peer& peer) { return !peer.has_ended(); });
  for (Peer& peer : peers_) {
    static_cast<void>(attempt([&] { peer.outbox().send(Close{.has_failed = 1}); }));
    peer.lifecycle().cut(named);
  }
  if (has_peers) losses.tell(make_error(code_of(named), named.message(), ". Messages may have been lost."));
  log(config, LogLevel::error, named.message());
}

void WorkerCore::close_if_stopped() {
  if (!is_stopping() || peers_not_gone_ != 0 || (gpu_ && !gpu_->is_idle())) return;
  transports_.clear();
  if (tracer) tracer->stop_gathering();
  executor->close_after_turn(*stopped_);
}

ForeignLoop& WorkerCore::foreign_loop() {
  if (!is_inline) {
    Error{Errc::invalid_argument, "a threaded worker needs no event loop. Only an inline one has a descriptor to arm."}
        .raise();
  }
  const std::scoped_lock lock{foreign_loop_mutex_};
  return foreign_loop_ ? *foreign_loop_ : foreign_loop_.emplace(*executor);
}

void WorkerCore::pin() noexcept {
  const std::scoped_lock lock{pin_mutex_};
  if (pins_++ == 0) pinned_ = weak_from_this().lock();
}

std::shared_ptr<WorkerCore> WorkerCore::unpin() noexcept {
  const std::scoped_lock lock{pin_mutex_};
  return --pins_ == 0 ? std::move(pinned_) : pinned_;
}

Endpoint WorkerCore::add_peer(Connection connection) {
  loop().keep_spare_memory();
  auto* peer = new Peer{*this, std::move(connection), ++endpoints_opened_};
  peers_.push_back(*peer);
  ++peers_not_gone_;
  losses.on_new_peer();
  ++connection_counts.connections;
  return peer->handle();
}

void WorkerCore::on_peer_gone(Peer& peer, const Error& peer_down) {
  --peers_not_gone_;
  --connection_counts.connections;  // This frees the connection's place first, so that the handler can connect again.
  close_if_stopped();
  if (peer.Link<Unaccepted>::is_linked() && !is_stopping()) {
    loop().or_break_down([&] { gone_unaccepted_.push_back(peer.handle()); });
    if (gone_unaccepted_.size() > (has_accepted ? 1024U : 64U)) gone_unaccepted_.pop_front();
  }
  if (!peer_down || !peer_down_handler) return;
  const auto logging_throws = [this](const auto& step) {
    try {
      step();
    } catch (...) {
      log(config, LogLevel::error,
          "the handler for peers that go down threw: ", Error::from_current_exception().message());
    }
  };
  logging_throws([&] {
    const Error named = make_error(code_of(peer_down), "connection to ", peer.name, ": ", peer_down.message());
    executor->at_home([this, logging_throws, endpoint = peer.handle(), named] {
      const auto handler = peer_down_handler;  // It may have been removed meanwhile, and may remove itself.
      if (handler) logging_throws([&] { (*handler)(endpoint, named); });
    });
  });
}

void WorkerCore::delete_peer(Peer& peer) {
  peer.add_totals_to(of_deleted_peers_);
  peer.add_rails_to(of_deleted_peers_);
  messages.forget(peer.inbox());
  delete &peer;
}

Metrics WorkerCore::snapshot() const {
  Metrics sum = of_deleted_peers_;
  sum.strays_dropped = connection_counts.strays_dropped;
  sum.connections_refused = connection_counts.connections_refused;
  sum.endpoints_opened = endpoints_opened_;
  sum.endpoints_lost = endpoints_lost;
  messages.metrics.add_to(sum);
  for (const Peer& peer : peers_) {
    peer.add_totals_to(sum);
    peer.add_rails_to(sum);
    if (peer.has_ended()) continue;
    const Metrics& own = sum.endpoints.emplace_back(peer.snapshot());
    sum.paths.insert(sum.paths.end(), own.paths.begin(), own.paths.end());
  }
  return sum;
}

}  // namespace weft::detail
