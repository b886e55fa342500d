// The way from Weft's threads to Python's.
#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "interpreter.hpp"

namespace weft::python {

/// Keeps Python's memory alive. The last copy must go with the GIL held.
using Keep = std::shared_ptr<const void>;

/// Makes the arguments for a listener, with the GIL held, out of C++ values. An invalid object means "don't call".
using Arguments = std::function<nb::object()>;

/// The half of a queue that any thread may hold.
class Inlet {
 public:
  struct Event {
    std::uint64_t listener;
    bool is_last;
    Arguments arguments;
  };

  Inlet();
  Inlet(const Inlet&) = delete;
  Inlet& operator=(const Inlet&) = delete;
  ~Inlet();

  void post(Event event);
  std::vector<Event> take();
  /// Readable while there are events.
  [[nodiscard]] int descriptor() const noexcept { return bell_; }

 private:
  int bell_;
  std::mutex mutex_;
  std::vector<Event> events_;
};

/// Stands for a Python object in a queue, on any thread. The queue lets go of the object after the events sent here.
class Subscription {
 public:
  Subscription(std::shared_ptr<Inlet> inlet, std::uint64_t listener) : inlet_(std::move(inlet)), listener_(listener) {}
  Subscription(const Subscription&) = delete;
  Subscription& operator=(const Subscription&) = delete;
  ~Subscription() { inlet_->post({listener_, true, std::move(last_words)}); }

  void send(Arguments arguments) const { inlet_->post({listener_, false, std::move(arguments)}); }

  /// Sent as it goes.
  Arguments last_words;

 private:
  std::shared_ptr<Inlet> inlet_;
  std::uint64_t listener_;
};

/// The half that Python holds. Use it with the GIL held.
class Queue {
 public:
  /// The one that Weft's callback thread serves. The first call in a process starts that thread.
  static Queue& for_callbacks();

  /// Holds `listener`, which may be invalid, and `keep`, until the subscription has gone.
  std::shared_ptr<Subscription> subscribe(nb::object listener, Keep keep = {});
  /// A `(listener, arguments)` for each event so far.
  nb::list take();
  [[nodiscard]] int descriptor() const noexcept { return inlet_->descriptor(); }
  /// Makes the descriptor readable.
  void wake() const { inlet_->post({0, false, {}}); }

 private:
  std::shared_ptr<Inlet> inlet_ = std::make_shared<Inlet>();
  std::unordered_map<std::uint64_t, std::pair<nb::object, Keep>> listeners_;
  std::uint64_t last_listener_ = 0;
};

/// A subscription of `handler` on the callback thread, or null for None.
std::shared_ptr<Subscription> subscribe_handler(nb::handle handler);

void bind_queue(nb::module_& module);

}  // namespace weft::python
