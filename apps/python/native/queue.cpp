// Posting events on Weft's threads, and turning them into Python objects on Python's.
#include "queue.hpp"

#include <sys/eventfd.h>
#include <unistd.h>

namespace weft::python {

Inlet::Inlet() : bell_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (bell_ < 0) refuse(Errc::out_of_resources, "there is no file descriptor left for an eventfd");
}

Inlet::~Inlet() { ::close(bell_); }

void Inlet::post(Event event) {
  const std::scoped_lock lock{mutex_};
  if (events_.empty()) ::eventfd_write(bell_, 1);
  events_.push_back(std::move(event));
}

std::vector<Inlet::Event> Inlet::take() {
  const std::scoped_lock lock{mutex_};
  eventfd_t count = 0;
  ::eventfd_read(bell_, &count);
  return std::exchange(events_, {});
}

Queue& Queue::for_callbacks() {
  static constinit FromPackage start_serving{"weft._callbacks", "start"};
  // Never destroyed: what it keeps may be in use until the process ends.
  static constinit std::pair<Queue, Birth>* current = nullptr;
  if (current == nullptr || current->second.is_inherited()) {
    current = new std::pair<Queue, Birth>;
    start_serving(nb::cast(&current->first, nb::rv_policy::reference));
  }
  return current->first;
}

std::shared_ptr<Subscription> Queue::subscribe(nb::object listener, Keep keep) {
  listeners_.emplace(++last_listener_, std::pair{std::move(listener), std::move(keep)});
  return std::make_shared<Subscription>(inlet_, last_listener_);
}

nb::list Queue::take() {
  nb::list calls;
  // Making arguments, and letting go of an object, may run code that subscribes. So no iterator is kept.
  for (const Inlet::Event& event : inlet_->take()) {
    if (const nb::object arguments = event.arguments ? event.arguments() : nb::object{}; arguments.is_valid())
      calls.append(nb::make_tuple(listeners_.at(event.listener).first, arguments));
    if (event.is_last) static_cast<void>(listeners_.extract(event.listener));
  }
  return calls;
}

std::shared_ptr<Subscription> subscribe_handler(nb::handle handler) {
  static constinit FromPackage checked{"weft._callbacks", "checked"};
  return handler.is_none() ? nullptr : Queue::for_callbacks().subscribe(checked(handler));
}

void bind_queue(nb::module_& module) {
  nb::class_<Queue>(module, "_Queue", nb::is_weak_referenceable())
      .def(nb::init<>())
      .def("fileno", &Queue::descriptor)
      .def("take", &Queue::take)
      .def("wake", &Queue::wake);
}

}  // namespace weft::python
