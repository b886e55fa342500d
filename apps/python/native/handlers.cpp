// Binds a worker's handlers. The worker's thread only queues what has happened, and the callback thread calls them.
#include "worker.hpp"

namespace weft::python {
namespace {

/// Queues the active messages of one id. When the Python handler falls behind, it takes the C++ one away until the
/// queue has been fetched. The messages then wait in the library, whose credits hold their senders back.
class ActiveRelay : public std::enable_shared_from_this<ActiveRelay> {
 public:
  ActiveRelay(const PyWorker& owner, std::uint16_t id, std::shared_ptr<Subscription> subscription,
              std::shared_ptr<const std::atomic<bool>> is_in_force)
      : owner_(owner.address),
        worker_(owner.open()),
        id_(id),
        subscription_(std::move(subscription)),
        is_in_force_(std::move(is_in_force)) {}

  void install(const Worker& worker) {
    worker.on_active_message(id_, [self = shared_from_this()](const ActiveMessage& message) { self->relay(message); });
  }

 private:
  static constexpr std::ptrdiff_t longest_backlog = 8 << 20;
  static constexpr std::ptrdiff_t overhead = 256;

  void relay(const ActiveMessage& message) {
    const std::ptrdiff_t cost = overhead + std::ssize(message.header) + std::ssize(message.payload);
    subscription_->send([self = shared_from_this(), cost, source = message.source,
                         header = std::vector(message.header.begin(), message.header.end()),
                         payload = std::vector(message.payload.begin(), message.payload.end())]() -> nb::object {
      static constinit FromPackage make{"weft.records", "ActiveMessage"};
      self->backlog_ -= cost;
      if (*self->owner_ == nullptr) return {};
      return nb::make_tuple(make((*self->owner_)->to_python(source), bytes_of(header), bytes_of(payload)));
    });
    if (backlog_.fetch_add(cost) + cost > longest_backlog) pause();
  }

  void pause() {
    const std::shared_ptr<Worker> worker = worker_.lock();
    if (!worker) return;
    subscription_->send([self = shared_from_this()] {
      self->resume();
      return nb::object{};
    });
    worker->on_active_message(id_, {});
  }

  /// On the worker's thread, where it cannot cross with the setting of another handler.
  void resume() {
    const std::shared_ptr<Worker> worker = worker_.lock();
    if (!worker) return;
    worker->run([self = shared_from_this()] {
      const std::shared_ptr<Worker> still_there = self->worker_.lock();
      if (still_there && *self->is_in_force_) self->install(*still_there);
    });
  }

  std::shared_ptr<PyWorker*> owner_;
  std::weak_ptr<Worker> worker_;
  std::uint16_t id_;
  std::shared_ptr<Subscription> subscription_;
  std::shared_ptr<const std::atomic<bool>> is_in_force_;
  std::atomic<std::ptrdiff_t> backlog_{0};
};

/// Ends the term of the handler for `id`, and gives the flag for the next one.
std::shared_ptr<const std::atomic<bool>> next_term(PyWorker& self, std::uint16_t id) {
  std::shared_ptr<std::atomic<bool>>& is_in_force = self.handlers[id];
  if (is_in_force) *is_in_force = false;
  return is_in_force = std::make_shared<std::atomic<bool>>(true);
}

void set_message_handler(PyWorker& self, std::uint16_t id, nb::handle handler) {
  std::shared_ptr<Subscription> subscription = subscribe_handler(handler);
  const std::shared_ptr<Worker> worker = self.open();
  const auto is_in_force = next_term(self, id);
  if (!subscription) return without_gil([&] { worker->on_active_message(id, {}); });
  const auto relay = std::make_shared<ActiveRelay>(self, id, std::move(subscription), is_in_force);
  without_gil([&] { relay->install(*worker); });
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
  next_term(self, id);
  without_gil([&] { worker->on_active_header(id, std::move(relay)); });
}

void set_peer_down_handler(const PyWorker& self, nb::handle handler) {
  std::function<void(const Endpoint&, const Error&)> relay;
  if (const std::shared_ptr<Subscription> subscription = subscribe_handler(handler)) {
    relay = [subscription, owner = self.address](const Endpoint& peer, const Error& cause) {
      subscription->send([owner, peer, cause] {
        return *owner != nullptr ? nb::make_tuple((*owner)->to_python(peer), exception_for(cause)) : nb::object{};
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
