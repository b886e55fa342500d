// Contexts, workers and endpoints as Python holds them. Use them with the GIL held.
#pragma once

#include <weft/cuda.hpp>

#include <deque>
#include <map>

#include "future.hpp"
#include "line.hpp"
#include "memory.hpp"

namespace weft::python {

class ActiveRelay;
class PyEndpoint;

/// `weft.Context`
struct PyContext {
  Owned<Context> context;
};

/// `weft.Worker`. Its endpoints, listeners and futures keep it alive.
class PyWorker {
 public:
  PyWorker(nb::handle object, nb::object owner, const WorkerOptions& options);
  PyWorker(const PyWorker&) = delete;
  PyWorker& operator=(const PyWorker&) = delete;
  ~PyWorker();

  /// Refuses one that was closed. Hold it through a call without the GIL, while another thread may close it.
  [[nodiscard]] std::shared_ptr<Worker> open() const;
  void close();
  static void close_all();

  /// Calls `start` now, or else when `stream` and those before it in `line` allow. It may run on any thread.
  template <class Start>
  auto in_order(const std::shared_ptr<Line>& line, Stream stream, Start start,
                Line::Part part = Line::Part::other) const {
    if (!stream && line->is_open_to(part)) return start();
    Future<void> gate = stream ? after(*open(), stream->handle, stream->gpu) : Future<void>{std::in_place};
    return Line::join<typename decltype(start())::value_type>(line, part, std::move(gate), std::move(start));
  }

  PyFuture receive(const Match& match, nb::handle into, nb::handle stream);
  PyFuture next_note(const PyEndpoint* source);
  std::vector<Note> take_notes();
  nb::list notes();

  /// The one `weft.Endpoint` for a connection.
  nb::object to_python(const Endpoint& endpoint);
  nb::object to_python(const std::shared_ptr<Outcome>& outcome);
  [[nodiscard]] nb::object self() const { return nb::borrow(self_); }

  const nb::object context;
  const bool is_inline;
  std::string name;
  /// This worker, or null once it has gone. Events carry it through other threads, which do not look inside.
  const std::shared_ptr<PyWorker*> address = std::make_shared<PyWorker*>(this);
  const std::shared_ptr<Line> receives = std::make_shared<Line>();
  /// Its handlers keep it alive.
  std::weak_ptr<ActiveRelay> active_relay;

 private:
  friend PyEndpoint;
  nb::object to_python(const Note& note);
  void forget_repeats_of(const Error& loss);

  nb::handle self_;
  Owned<Worker> worker_;
  std::multimap<std::string, PyEndpoint*> endpoints_;
  const PyEndpoint* latest_source_ = nullptr;
  std::deque<Future<Note>> notes_ahead_;
  Polled notes_polled_;
  Birth birth_;
};

/// `weft.Endpoint`
class PyEndpoint {
 public:
  PyEndpoint(PyWorker& owner, Endpoint endpoint);
  PyEndpoint(const PyEndpoint&) = delete;
  PyEndpoint& operator=(const PyEndpoint&) = delete;
  ~PyEndpoint();

  [[nodiscard]] const Endpoint& get() const { return *endpoint_.get(); }

  PyWorker& worker;
  const std::shared_ptr<Line> line = std::make_shared<Line>();
  Unseen unseen;

 private:
  nb::object worker_object_;
  Owned<Endpoint> endpoint_;
  std::multimap<std::string, PyEndpoint*>::iterator place_;
};

/// `weft.Claim`
struct PyClaim {
  nb::object worker;
  nb::object source;
  std::uint64_t tag;
  std::size_t size;
  std::shared_ptr<Claim> claim;  ///< Null once it has been used.
};

inline PyEndpoint& endpoint_of(nb::handle endpoint) { return *nb::inst_ptr<PyEndpoint>(endpoint); }
/// Of a `weft.Worker` or a `weft.Endpoint`.
inline PyWorker& worker_of(nb::handle owner) {
  const auto* endpoint = bound<PyEndpoint>(owner);
  return endpoint != nullptr ? endpoint->worker : *nb::inst_ptr<PyWorker>(owner);
}

/// Gives a new object to Python.
template <class T>
nb::object adopted(T* object) {
  return nb::cast(object, nb::rv_policy::take_ownership);
}

nb::object to_python(const Metrics& it);
/// Of a `weft.Worker` or a `weft.Endpoint`.
Metrics metrics_of(nb::handle source);

void bind_context(nb::module_& module);
void bind_endpoint(nb::module_& module);
void bind_handlers(nb::class_<PyWorker>& worker);
void bind_metrics(nb::module_& module);
void bind_worker(nb::module_& module);

}  // namespace weft::python
