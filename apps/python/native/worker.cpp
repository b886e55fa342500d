// Binds the worker, and what arrives at it.
#include "worker.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <set>

#include "awaiting.hpp"
#include "metadata.hpp"

namespace weft::python {
namespace {

/// How many notes `notes()` keeps asked for, so that it finds them here and need not wait for the worker.
constexpr std::size_t notes_asked_ahead = 256;

/// A new peer cancels the news that the last one had closed, which a wait that was asked ahead may have got meanwhile.
bool is_outdated(const Worker& worker, const Error& news) {
  return news.code() == Errc::closed && without_gil([&] { return !worker.metrics().endpoints.empty(); });
}

/// `weft.Listener`
struct PyListener {
  nb::object worker;
  Owned<Listener> listener;

  [[nodiscard]] const Listener& open() const {
    if (!listener.get()) refuse(Errc::closed, "the listener was closed");
    return *listener.get();
  }
  void close() {
    if (const std::shared_ptr<Listener> closing = listener.get()) without_gil([&] { closing->close(); });
    listener.reset();
  }
};

template <class... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <class... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

std::set<PyWorker*>& all_workers() {
  static auto* const workers = new std::set<PyWorker*>;  // A worker may outlive the statics.
  return *workers;
}

constinit Name source_field{"source"}, tag_field{"tag"}, size_field{"size"}, data_field{"data"};

Error worker_closed() { return {Errc::closed, "the worker was closed"}; }

Worker start_worker(nb::handle context, const WorkerOptions& options) {
  Queue::for_callbacks();
  const std::shared_ptr<Context> shared = nb::cast<const PyContext&>(context).context.get();
  return without_gil([&] { return Worker{*shared, options}; });
}

OnPeerLoss policy_named(const std::string& name) {
  if (name == "fail_if_last") return OnPeerLoss::fail_if_last;
  if (name == "fail_always") return OnPeerLoss::fail_always;
  if (name == "keep_waiting") return OnPeerLoss::keep_waiting;
  refuse(Errc::invalid_argument, "on_peer_loss is fail_if_last, fail_always or keep_waiting, and not \"" + name + "\"");
}

void make_worker(nb::pointer_and_handle<PyWorker> self, PyContext* context, const std::optional<std::string>& name,
                 bool is_inline, std::optional<int> cpu, std::optional<double> spin, const std::string& on_peer_loss) {
  WorkerOptions options{.mode = is_inline ? Mode::inline_progress : Mode::threaded,
                        .cpu = cpu,
                        .name = name.value_or(""),
                        .on_peer_loss = policy_named(on_peer_loss)};
  if (spin) {
    const Seconds time = seconds_of(*spin);
    options.spin = time < std::chrono::years{100} ? std::chrono::duration_cast<std::chrono::nanoseconds>(time)
                                                  : std::chrono::nanoseconds::max();
  }
  std::construct_at(self.p, self.h, context != nullptr ? nb::find(*context) : nb::type<PyContext>()(), options);
}

Match match_of(std::optional<std::uint64_t> tag, std::optional<std::uint64_t> mask, const PyEndpoint* source) {
  const Match match = tag ? Match{Tag{*tag}, mask.value_or(Match::all_bits)} : Match::any();
  return source != nullptr ? match.from(source->get()) : match;
}

/// Makes a start that may run late, on another thread, when the worker may be gone.
template <class Start>
auto with_worker(const std::shared_ptr<Worker>& worker, Start start) {
  return [weak = std::weak_ptr{worker}, start = std::move(start)] {
    const std::shared_ptr<Worker> locked = weak.lock();
    return locked ? start(*locked) : decltype(start(*locked)){worker_closed()};
  };
}

PyFuture receive_claimed(PyClaim& self, nb::handle into, nb::handle after) {
  const LocalArgument local{into, Use::destination};
  const Stream stream = stream_for(after, local.busy_stream);
  if (!self.claim) refuse(Errc::invalid_argument, "the claimed message was already received or discarded");
  PyWorker& worker = worker_of(self.worker);
  auto start = with_worker(worker.open(), [claim = self.claim, bytes = local.bytes](const Worker& open) {
    return open.receive(std::move(*claim), bytes.buffer());
  });
  // After an error in the arguments, which this throws, the claim is still good.
  PyFuture future{worker.in_order(worker.receives, stream, std::move(start)), self.worker, Role::plain, local.keep};
  self.claim.reset();
  return future;
}

PyFuture connect_to(const PyWorker& self, nb::handle address, const std::optional<std::string>& secret) {
  const std::shared_ptr<Worker> worker = self.open();
  const auto connect = [&](const auto&... to) {
    return PyFuture{without_gil([&] { return worker->connect(to...); }), self.self(), Role::wait};
  };
  if (secret && !PyUnicode_Check(address.ptr())) throw nb::type_error("a secret goes with an address, host:port");
  if (secret) return connect(nb::cast<std::string>(address), *secret);
  if (const auto* peer = bound<PyMetadata>(address)) return connect(peer->metadata);
  if (PyUnicode_Check(address.ptr())) return connect(nb::cast<std::string>(address));
  throw nb::type_error(
      "a peer's address is a string, host:port, or the Metadata that import_metadata makes of its blob");
}

nb::bytes metadata_of(const PyWorker& self, nb::handle listener, nb::handle regions, nb::handle data) {
  NamedKeys keys;
  if (!regions.is_none() && !nb::hasattr(regions, "items")) throw nb::type_error("the regions are a dict, by name");
  for (const nb::handle item : regions.is_none() ? nb::tuple{} : regions.attr("items")()) {
    const nb::object name = item[0];
    const std::optional<Key> key = key_of(nb::object{item[1]});
    if (!key || !PyUnicode_Check(name.ptr())) {
      const std::string which = nb::repr(name).c_str();
      throw nb::type_error(
          ("regions[" + which + "] must be a Region or a Grant, under a name that is a string").c_str());
    }
    keys.emplace_back(nb::cast<std::string>(name), *key);
  }
  const std::string bytes = copy_of(data, "the data");
  if (const auto* own = bound<PyListener>(listener)) return bytes_of(self.open()->metadata(own->open(), keys, bytes));
  if (!PyUnicode_Check(listener.ptr())) throw nb::type_error("the listener is a Listener, or the host:port of one");
  return bytes_of(self.open()->metadata(nb::cast<std::string>(listener), keys, bytes));
}

bool progress_of(const PyWorker& self, double seconds) {
  const std::shared_ptr<Worker> worker = self.open();
  if (!self.is_inline) return false;
  if (seconds == 0) return without_gil([&] { return worker->progress(); });
  return wait_interruptibly(seconds_of(seconds), [&](Seconds slice) {
    return worker->progress(std::chrono::duration_cast<std::chrono::nanoseconds>(slice));
  });
}

void bind_listener(nb::module_& module) {
  nb::class_<PyListener>(module, "Listener")
      .def("accept",
           [](nb::pointer_and_handle<PyListener> self) {
             if (is_cancel_overdue()) return never_started();
             return PyFuture{self.p->open().accept(), self.p->worker, Role::wait,
                             std::make_shared<const nb::object>(nb::borrow(self.h))};
           })
      .def_prop_ro("address", [](const PyListener& self) { return self.open().address(); })
      .def_prop_ro("port", [](const PyListener& self) { return self.open().port(); })
      .def("close", &PyListener::close)
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](PyListener& self, const nb::args&) { self.close(); });
}

void bind_claim(nb::module_& module) {
  nb::class_<PyClaim>(module, "Claim")
      .def_ro("source", &PyClaim::source)
      .def_ro("tag", &PyClaim::tag)
      .def_ro("size", &PyClaim::size)
      .def("receive", receive_claimed, "into"_a, nb::kw_only(), "after"_a = nb::none())
      .def("discard", [](PyClaim& self) {
        if (const std::shared_ptr<Claim> claim = std::move(self.claim)) *claim = {};
      });
}

}  // namespace

PyWorker::PyWorker(nb::handle object, nb::object owner, const WorkerOptions& options)
    : context(std::move(owner)),
      is_inline(options.mode == Mode::inline_progress),
      self_(object),
      worker_(start_worker(context, options)) {
  name = open()->name();
  all_workers().insert(this);
}

PyWorker::~PyWorker() {
  *address = nullptr;
  all_workers().erase(this);
  close();
}

std::shared_ptr<Worker> PyWorker::open() const {
  if (!worker_.get()) throw Exception{worker_closed()};
  return worker_.get();
}

void PyWorker::close() { worker_.reset(); }

void PyWorker::close_all() {
  std::vector<nb::object> workers;  // Closing one lets other threads run, which may drop another.
  for (const PyWorker* worker : all_workers()) workers.push_back(worker->self());
  for (const nb::object& worker : workers) worker_of(worker).close();
}

PyFuture PyWorker::receive(const Match& match, nb::handle into, nb::handle stream) {
  if (is_cancel_overdue()) return never_started();
  if (into.is_none()) {
    const Stream busy = stream_for(stream);
    auto start = with_worker(open(), [match](const Worker& worker) { return worker.receive(match); });
    return {in_order(receives, busy, std::move(start)), self(), Role::wait};
  }
  LocalArgument local{into, Use::destination};
  const Stream busy = stream_for(stream, local.busy_stream);
  if (!busy && receives->is_open_to(Line::Part::other))
    return {open()->receive(match, local.bytes.buffer()), self(), Role::plain, std::move(local.keep)};
  auto start = with_worker(
      open(), [match, bytes = local.bytes](const Worker& worker) { return worker.receive(match, bytes.buffer()); });
  return {in_order(receives, busy, std::move(start)), self(), Role::plain, std::move(local.keep)};
}

PyFuture PyWorker::next_note(const PyEndpoint* source) {
  birth_.refuse_if_inherited();
  if (is_cancel_overdue()) return never_started();
  if (source != nullptr && !notes_ahead_.empty())
    refuse(Errc::invalid_argument, "next_note cannot name a source on a worker whose notes() takes all notes");
  while (!notes_ahead_.empty()) {
    Future<Note> oldest = std::move(notes_ahead_.front());
    notes_ahead_.pop_front();
    if (!oldest.ready()) return {std::move(oldest), self(), Role::wait};
    Result<Note> note = oldest.result();
    if (note) return {Future<Note>{std::in_place, std::move(*note)}, self(), Role::wait};
    forget_repeats_of(note.failure());
    return {Future<Note>{note.failure()}, self(), Role::wait};
  }
  return {open()->next_note(source != nullptr ? source->get() : Endpoint{}), self(), Role::wait};
}

// A loss fails all the waits that were asked ahead, and is told once.
void PyWorker::forget_repeats_of(const Error& loss) {
  if (!notes_ahead_.empty() && !notes_ahead_.back().ready()) {  // The worker may be half-way through them.
    const std::shared_ptr<Worker> worker = open();
    without_gil([&] { static_cast<void>(worker->run([] {}).result()); });
  }
  for (Future<Note>& ahead : std::exchange(notes_ahead_, {})) {
    if (!ahead.ready()) {
      notes_ahead_.push_back(std::move(ahead));
    } else if (Result<Note> note = ahead.result()) {
      notes_ahead_.emplace_back(std::in_place, std::move(*note));
    } else if (note.message() != loss.message()) {
      notes_ahead_.emplace_back(note.failure());
    }
  }
}

std::vector<Note> PyWorker::take_notes() {
  const std::shared_ptr<Worker> worker = open();
  if (is_inline) without_gil([&] { return worker->progress(); });
  if (!is_inline && !notes_ahead_.empty() && !notes_ahead_.front().ready())
    notes_polled_.try_harder(notes_ahead_.front());
  std::vector<Note> arrived;
  // A sender that never pauses must not keep this call from returning.
  for (bool may_have_more = true; may_have_more && arrived.size() < 256 * notes_asked_ahead;) {
    while (!notes_ahead_.empty() && notes_ahead_.front().ready()) {
      Result<Note> note = notes_ahead_.front().result();
      notes_ahead_.pop_front();
      if (note) {
        arrived.push_back(std::move(*note));
      } else if (arrived.empty()) {
        forget_repeats_of(note.failure());
        if (!is_outdated(*worker, note.failure())) note.failure().raise();
      } else {  // The next call tells of it.
        notes_ahead_.emplace_front(note.failure());
        return arrived;
      }
    }
    may_have_more = notes_ahead_.empty();
    while (notes_ahead_.size() < notes_asked_ahead) notes_ahead_.push_back(worker->next_note());
    // Only in the first call, or after a flood: one turn of the worker brings what it holds.
    if (may_have_more) without_gil([&] { static_cast<void>(worker->run([] {}).result()); });
  }
  return arrived;
}

nb::list PyWorker::notes() {
  nb::list list;
  for (const Note& note : take_notes()) list.append(to_python(note));
  return list;
}

nb::object PyWorker::to_python(const Endpoint& endpoint) {
  if (latest_source_ != nullptr && latest_source_->get() == endpoint) return nb::find(*latest_source_);
  for (auto [at, end] = endpoints_.equal_range(endpoint.name()); at != end; ++at) {
    latest_source_ = at->second;
    if (latest_source_->get() == endpoint) return nb::find(*latest_source_);
  }
  return adopted(new PyEndpoint{*this, endpoint});
}

nb::object PyWorker::to_python(const Note& note) {
  static constinit FromPackage note_class{"weft.records", "Note"};
  nb::object record = note_class.blank();
  source_field.set(record, to_python(note.source));
  data_field.set(record, bytes_of(note.bytes()));
  return record;
}

/// Two threads may do this at once for one outcome, so it leaves the value in place.
nb::object PyWorker::to_python(const std::shared_ptr<Outcome>& outcome) {
  static constinit FromPackage message_class{"weft.records", "Message"};
  static constinit FromPackage owned_class{"weft.records", "OwnedMessage"};
  const auto describe = [&](FromPackage& kind, const auto& it) {
    nb::object record = kind.blank();
    source_field.set(record, to_python(it.source));
    tag_field.set(record, nb::int_{it.tag.value});
    size_field.set(record, nb::int_{it.size});
    return record;
  };
  const auto message = [&](const Message& it) { return describe(message_class, it); };
  return std::visit<nb::object>(
      Overloaded{[](std::monostate) { return nb::none(); }, [](const Transferred&) { return nb::none(); },
                 [](std::uint64_t number) { return nb::int_{number}; },
                 [&](const Endpoint& it) { return to_python(it); }, [&](const Note& it) { return to_python(it); },
                 message, [&](const std::optional<Message>& it) { return it ? message(*it) : nb::none(); },
                 [&](const OwnedMessage& it) {
                   nb::object record = describe(owned_class, it);
                   data_field.set(record, bytes_of(it.bytes));
                   return record;
                 },
                 [&](const Claim& it) {
                   const Message& about = it.message();
                   return adopted(new PyClaim{self(), to_python(about.source), about.tag.value, about.size,
                                              std::shared_ptr<Claim>{outcome, &std::get<Claim>(outcome->value)}});
                 }},
      std::as_const(outcome->value));
}

void bind_worker(nb::module_& module) {
  using Number = std::optional<std::uint64_t>;
  bind_listener(module);
  bind_claim(module);
  nb::class_<PyWorker> worker{module, "Worker", nb::is_weak_referenceable()};
  worker
      .def("__init__", make_worker, "context"_a.none() = nb::none(), nb::kw_only(), "name"_a = nb::none(),
           "inline"_a = false, "cpu"_a = nb::none(), "spin"_a = nb::none(), "on_peer_loss"_a = "fail_if_last")
      .def_ro("context", &PyWorker::context)
      .def_ro("name", &PyWorker::name)
      .def(
          "listen",
          [](const PyWorker& self, const std::string& address) {
            const std::shared_ptr<Worker> open = self.open();
            return PyListener{self.self(), Owned{without_gil([&] { return open->listen(address); })}};
          },
          "address"_a = "127.0.0.1:0")
      .def("connect", connect_to, "address"_a, nb::kw_only(), "secret"_a = nb::none())
      .def("metadata", metadata_of, "listener"_a, "regions"_a = nb::none(), "data"_a = nb::bytes{""})
      .def(
          "receive",
          [](PyWorker& self, Number tag, nb::handle into, Number mask, const PyEndpoint* source, nb::handle after) {
            return self.receive(match_of(tag, mask, source), into, after);
          },
          "tag"_a = nb::none(), "into"_a = nb::none(), nb::kw_only(), "mask"_a = nb::none(),
          "source"_a.none() = nb::none(), "after"_a = nb::none())
      .def(
          "probe",
          [](const PyWorker& self, Number tag, Number mask, const PyEndpoint* source) {
            return PyFuture{self.open()->probe(match_of(tag, mask, source)), self.self()};
          },
          "tag"_a = nb::none(), nb::kw_only(), "mask"_a = nb::none(), "source"_a.none() = nb::none())
      .def(
          "claim",
          [](const PyWorker& self, Number tag, Number mask, const PyEndpoint* source) {
            if (is_cancel_overdue()) return never_started();
            auto start = with_worker(
                self.open(), [match = match_of(tag, mask, source)](const Worker& open) { return open.claim(match); });
            return PyFuture{self.in_order(self.receives, {}, std::move(start)), self.self(), Role::wait};
          },
          "tag"_a = nb::none(), nb::kw_only(), "mask"_a = nb::none(), "source"_a.none() = nb::none())
      .def("next_note", &PyWorker::next_note, nb::kw_only(), "source"_a.none() = nb::none())
      .def("notes", &PyWorker::notes)
      .def(
          "wait_counter",
          [](const PyWorker& self, const PySlice& counter, std::uint64_t target, const PyEndpoint* source) {
            const Endpoint from = source != nullptr ? source->get() : Endpoint{};
            return PyFuture{self.open()->wait_counter(counter.get(), target, from), self.self(), Role::wait,
                            counter.memory};
          },
          "counter"_a, "target"_a, nb::kw_only(), "source"_a.none() = nb::none())
      .def(
          "after",
          [](const PyWorker& self, nb::handle stream) {
            if (stream.is_none()) throw nb::type_error("a CUDA stream is needed, and not None");
            const auto nothing = [] { return Future<void>{std::in_place}; };
            return PyFuture{self.in_order(std::make_shared<Line>(), stream_for(stream), nothing), self.self()};
          },
          "stream"_a)
      .def("progress", progress_of, "timeout"_a = 0.0)
      .def("metrics", [](nb::pointer_and_handle<PyWorker> self) { return to_python(metrics_of(self.h)); })
      .def("close", &PyWorker::close)
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](PyWorker& self, const nb::args&) { self.close(); });
  bind_handlers(worker);
  module.def("_close_workers", PyWorker::close_all);
}

}  // namespace weft::python
