// Binds a worker's handlers. The worker's thread only queues what has happened, and the callback thread calls them.
#include "worker.hpp"

namespace weft::python {

/// Queues a worker's active messages. When the Python handlers fall behind, it takes all the C++ ones away until the
/// queue has been fetched. The messages then wait in the library, whose credits hold their senders back.
class ActiveRelay : public std::enable_shared_from_this<ActiveRelay> {
 public:
  explicit ActiveRelay(const PyWorker& owner) : owner_(owner.address), worker_(owner.open()) {}

  /// On the worker's thread, where it cannot cross with a pause. A null subscription removes the handler.
  void set(const Worker& worker, std::uint16_t id, const std::shared_ptr<Subscription>& subscription) {
    subscriptions_.erase(id);
    if (subscription) subscriptions_.emplace(id, subscription);
    subscription && !is_paused_ ? install(worker, id, subscription) : worker.on_active_message(id, {});
  }

  /// On the worker's thread. Calls `announce` once the messages of `peer`, which has gone, have all been queued.
  void after_messages_of(const Endpoint& peer, const std::function<void()>& announce) {
    if (is_paused_) return held_back_.push_back({peer, announce});
    Future<void> closed = peer.closed();
    if (closed.ready()) return announce();
    closed.then([self = shared_from_this(), peer, announce](const Result<void>& /*outcome*/) {
      self->after_messages_of(peer, announce);
    });
  }

 private:
  struct Departure {
    Endpoint peer;
    std::function<void()> announce;
  };
  static constexpr std::ptrdiff_t longest_backlog = 8 << 20;
  static constexpr std::ptrdiff_t overhead = 256;

  void install(const Worker& worker, std::uint16_t id, const std::shared_ptr<Subscription>& subscription) {
    worker.on_active_message(id, [self = shared_from_this(), subscription](const ActiveMessage& message) {
      self->relay(*subscription, message);
    });
  }

  void relay(const Subscription& subscription, const ActiveMessage& message) {
    const std::ptrdiff_t cost = overhead + std::ssize(message.header) + std::ssize(message.payload);
    subscription.send([self = shared_from_this(), cost, source = message.source,
                       header = std::vector(message.header.begin(), message.header.end()),
                       payload = std::vector(message.payload.begin(), message.payload.end())]() -> nb::object {
      static constinit FromPackage make{"weft.records", "ActiveMessage"};
      self->backlog_ -= cost;
      if (*self->owner_ == nullptr) return {};
      return nb::make_tuple(make((*self->owner_)->to_python(source), bytes_of(header), bytes_of(payload)));
    });
    if (backlog_.fetch_add(cost) + cost > longest_backlog) pause(subscription);
  }

  void pause(const Subscription& latest) {
    const std::shared_ptr<Worker> worker = worker_.lock();
    if (!worker) return;
    latest.send([self = shared_from_this()] {
      if (const std::shared_ptr<Worker> open = self->worker_.lock()) open->run([self] { self->resume(); });
      return nb::object{};
    });
    is_paused_ = true;
    for (const auto& [id, subscription] : subscriptions_) worker->on_active_message(id, {});
  }

  void resume() {
    const std::shared_ptr<Worker> worker = worker_.lock();
    if (!worker) return;
    is_paused_ = false;
    for (const auto& [id, subscription] : subscriptions_) install(*worker, id, subscription);
    for (const auto& [peer, announce] : std::exchange(held_back_, {})) after_messages_of(peer, announce);
  }

  std::shared_ptr<PyWorker*> owner_;
  std::weak_ptr<Worker> worker_;
  std::map<std::uint16_t, std::shared_ptr<Subscription>> subscriptions_;
  bool is_paused_ = false;
  std::vector<Departure> held_back_;
  std::atomic<std::ptrdiff_t> backlog_{0};
};

namespace {

std::shared_ptr<ActiveRelay> relay_of(PyWorker& self) {
  std::shared_ptr<ActiveRelay> relay = self.active_relay.lock();
  if (!relay) self.active_relay = relay = std::make_shared<ActiveRelay>(self);
  return relay;
}

void relay_to(PyWorker& self, std::uint16_t id, const std::shared_ptr<Subscription>& subscription) {
  const std::shared_ptr<Worker> worker = self.open();
  const std::shared_ptr<ActiveRelay> relay = relay_of(self);
  without_gil([&] { worker->run([&] { relay->set(*worker, id, subscription); }).get(); });
}

void set_message_handler(PyWorker& self, std::uint16_t id, nb::handle handler) {
  relay_to(self, id, subscribe_handler(handler));
}

void set_header_handler(PyWorker& self, std::uint16_t id, nb::handle handler) {
  std::function<void(std::span<const std::byte>, Claim)> relay;
  if (const std::shared_ptr<Subscription> subscription = subscribe_handler(handler)) {
    relay = [subscription, owner = self.address](std::span<const std::byte> bytes, Claim claim) {
      const auto outcome = std::make_shared<Outcome>();
      outcome->value = std::move(claim);
      subscription->send([owner, outcome, header = std::vector(bytes.begin(), bytes.end())] {
        return *owner != nullptr ? nb::make_tuple(bytes_of(header), (*owner)->to_python(outcome)) : nb::object{};
      });
    };
  }
  const std::shared_ptr<Worker> worker = self.open();
  relay_to(self, id, nullptr);
  without_gil([&] { worker->on_active_header(id, std::move(relay)); });
}

void set_peer_down_handler(PyWorker& self, nb::handle handler) {
  std::function<void(const Endpoint&, const Error&)> relay;
  if (const std::shared_ptr<Subscription> subscription = subscribe_handler(handler)) {
    relay = [subscription, owner = self.address, messages = relay_of(self)](const Endpoint& peer, const Error& cause) {
      messages->after_messages_of(peer, [subscription, owner, peer, cause] {
        subscription->send([owner, peer, cause] {
          return *owner != nullptr ? nb::make_tuple((*owner)->to_python(peer), exception_for(cause)) : nb::object{};
        });
      });
    };
  }
  const std::shared_ptr<Worker> worker = self.open();
  without_gil([&] { worker->on_peer_down(std::move(relay)); });
}

}  // namespace

void bind_handlers(nb::class_<PyWorker>& worker) {
  worker.def("on_active_message", set_message_handler, "id"_a, "handler"_a.none())
      .def("on_active_header", set_header_handler, "id"_a, "handler"_a.none())
      .def("on_peer_down", set_peer_down_handler, "handler"_a.none());
}

}  // namespace weft::python
