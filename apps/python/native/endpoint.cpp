// Binds the endpoint: each operation turns its arguments into C++ values, and keeps Python's memory in its future.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "page_tables.hpp"
#include "worker.hpp"

namespace weft::python {
namespace {

using EndpointSelf = nb::pointer_and_handle<PyEndpoint>;

/// `start(endpoint)` may run late and on another thread, so it must hold nothing of Python's.
template <class Start>
PyFuture post(EndpointSelf self, Role role, Stream stream, Keep keep, Start start,
              Line::Part part = Line::Part::other) {
  const PyEndpoint& peer = *self.p;
  const Endpoint& endpoint = peer.get();
  if (!stream && peer.line->is_open_to(part)) {
    const bool was_alive = endpoint.alive();
    PyFuture future{start(endpoint), nb::borrow(self.h), role, std::move(keep)};
    if (!was_alive) future.await_verdict();
    return future;
  }
  const std::uint64_t ticket = peer.line->next_ticket();
  auto later = [endpoint, start = std::move(start)] { return start(endpoint); };
  return PyFuture{peer.worker.in_order(peer.line, stream, std::move(later), part), nb::borrow(self.h), role,
                  std::move(keep)}
      .with_ticket(ticket);
}

/// A negative number counts from 2^64, so that adding it subtracts.
std::uint64_t word_of(nb::handle number) {
  if (std::uint64_t word = 0; nb::try_cast(number, word)) return word;
  const std::int64_t word = PyLong_AsLongLong(number.ptr());
  if (word == -1 && PyErr_Occurred() != nullptr) throw nb::python_error{};
  return static_cast<std::uint64_t>(word);
}

std::string note_of(nb::handle note) {
  if (PyUnicode_Check(note.ptr())) return copy_of(nb::object{note.attr("encode")()}, "the note");
  // NumPy's integers are buffers too, and its arrays have an __index__.
  if (PyIndex_Check(note.ptr()) == 0 || PySequence_Check(note.ptr()) != 0) return copy_of(note, "the note");
  const std::uint64_t id = word_of(note);
  return {reinterpret_cast<const char*>(&id), sizeof id};
}

Signal signal_of(nb::handle note, const PyRemoteSlice* counter, std::uint64_t amount) {
  if (note.is_none()) return counter != nullptr ? Signal::add(counter->slice, amount) : Signal{};
  if (counter != nullptr) refuse(Errc::invalid_argument, "an operation carries a note or a counter, and not both");
  return Signal::note(note_of(note));
}

/// The items of a list or a tuple. Anything else has none.
class Items {
 public:
  explicit Items(nb::handle object) noexcept : object_(object.ptr()) {
    // The checks for an exact type make no call.
    if (PyTuple_CheckExact(object_) || (!PyList_CheckExact(object_) && PyTuple_Check(object_))) {
      item_at_ = PyTuple_GetItem;
    } else if (PyList_CheckExact(object_) || PyList_Check(object_)) {
      item_at_ = PyList_GetItem;
    }
  }
  [[nodiscard]] Py_ssize_t size() const noexcept { return item_at_ != nullptr ? Py_SIZE(object_) : 0; }
  nb::handle operator[](Py_ssize_t index) const noexcept { return item_at_(object_, index); }

 private:
  PyObject* object_;
  PyObject* (*item_at_)(PyObject*, Py_ssize_t) = nullptr;
};

/// Calls `take(local, remote)` for each of `[(local, remote), ...]`, which is a list or a tuple.
template <class Local, class Remote, class Take>
void for_each_pair(nb::handle given, const char* kinds, Take take) {
  const Items pairs{given};
  for (Py_ssize_t index = 0; index < pairs.size(); ++index) {
    const Items pair{pairs[index]};
    const auto* local = pair.size() == 2 ? bound<Local>(pair[0]) : nullptr;
    const auto* remote = pair.size() == 2 ? bound<Remote>(pair[1]) : nullptr;
    if (local == nullptr || remote == nullptr)
      throw nb::type_error(("element " + std::to_string(index) + " is not a pair of " + kinds).c_str());
    take(*local, *remote);
  }
}

Priority priority_of(nb::handle name) {
  if (name.is_none()) return Priority::by_size;
  if (name.equal(nb::str{"urgent"})) return Priority::urgent;
  if (name.equal(nb::str{"background"})) return Priority::background;
  throw nb::value_error(R"(the priority is "urgent", "background" or None)");
}

/// Spares the usual call a copy of the handle.
auto at_priority(Priority priority, const Endpoint& peer, const auto& start) {
  return priority == Priority::by_size ? start(peer) : start(peer.with_priority(priority));
}

/// A put or a read, in any of its forms.
struct Transfer {
  Use use;
  Signal signal;
  bool has_note;
  Priority priority;
  Completion completion = Completion::source_reusable;

  [[nodiscard]] Line::Part part(bool is_empty) const {
    return has_note && is_empty ? Line::Part::bare_note : Line::Part::transfer;
  }
  template <class... Sides>
  Future<Timing> operator()(const Endpoint& peer, const Sides&... sides) const {
    return at_priority(priority, peer, [&](const Endpoint& to) {
      return (use == Use::source ? to.put(sides..., signal, completion) : to.read(sides..., signal)).timing();
    });
  }
};

PyFuture transfer_elements(EndpointSelf self, const Transfer& move, nb::handle pairs, nb::handle after) {
  const auto keep = std::make_shared<std::vector<Keep>>();
  std::vector<Element> elements;
  elements.reserve(nb::len(pairs));
  for_each_pair<PySlice, PyRemoteSlice>(pairs, "a Slice and a RemoteSlice", [&](const auto& local, const auto& remote) {
    elements.emplace_back(local.get(), remote.slice);
    if (keep->empty() || keep->back() != local.memory) keep->push_back(local.memory);
  });
  const Line::Part part =
      move.part(std::ranges::all_of(elements, [](const Element& it) { return it.local.size() == 0; }));
  return post(
      self, Role::one_sided, stream_for(after), keep,
      [move, list = std::move(elements)](const Endpoint& peer) { return move(peer, list); }, part);
}

PyFuture transfer_page_pairs(EndpointSelf self, const Transfer& move, nb::handle pairs, nb::handle after) {
  const auto keep = std::make_shared<std::vector<Keep>>();
  std::vector<std::pair<std::shared_ptr<const Chosen<Slice>>, std::shared_ptr<const Chosen<RemoteSlice>>>> sides;
  for_each_pair<PyPages<Slice>, PyPages<RemoteSlice>>(pairs, "Pages and RemotePages",
                                                      [&](const auto& local, const auto& remote) {
                                                        sides.emplace_back(local.chosen, remote.chosen);
                                                        keep->push_back(local.memories);
                                                      });
  return post(
      self, Role::one_sided, stream_for(after), keep,
      [move, chosen = std::move(sides)](const Endpoint& peer) {
        std::vector<PagePair> list;
        list.reserve(chosen.size());
        for (const auto& [here, there] : chosen) list.emplace_back(here->pages(), there->pages());
        return move(peer, list);
      },
      Line::Part::transfer);
}

PyFuture transfer(EndpointSelf self, const Transfer& move, nb::handle local, nb::handle remote, nb::handle after) {
  if (const auto* theirs = bound<PyRemoteSlice>(remote)) {
    LocalArgument argument{local, move.use};
    return post(
        self, Role::one_sided, stream_for(after, argument.busy_stream), std::move(argument.keep),
        [move, bytes = std::move(argument.bytes), slice = theirs->slice](const Endpoint& peer) {
          return move(peer, bytes.buffer(), slice);
        },
        move.part(theirs->slice.size() == 0));
  }
  const auto* mine = bound<PyPages<Slice>>(local);
  if (const auto* theirs = bound<PyPages<RemoteSlice>>(remote); mine != nullptr && theirs != nullptr) {
    return post(
        self, Role::one_sided, stream_for(after), mine->memories,
        [move, here = mine->chosen, there = theirs->chosen](const Endpoint& peer) {
          return move(peer, here->pages(), there->pages());
        },
        Line::Part::transfer);
  }
  if (!remote.is_none()) {
    throw nb::type_error(
        "the two sides are a buffer and a RemoteSlice, or the pages of a PageTable and those of a RemotePageTable");
  }
  if (PyObject_CheckBuffer(local.ptr()) != 0 || mine != nullptr) throw nb::type_error("the remote side is missing");
  const nb::tuple pairs{local};
  const Items first{pairs.empty() ? nb::handle{Py_None} : nb::handle{pairs[0]}};
  const bool has_pages = first.size() == 2 && bound<PyPages<Slice>>(first[0]) != nullptr;
  return has_pages ? transfer_page_pairs(self, move, pairs, after) : transfer_elements(self, move, pairs, after);
}

PyFuture put_to(EndpointSelf self, nb::handle local, nb::handle remote, nb::handle note, const PyRemoteSlice* counter,
                std::uint64_t amount, bool is_visible, nb::handle priority, nb::handle after) {
  const Clock::time_point called_at = Clock::now();
  const Completion completion = is_visible ? Completion::visible_at_target : Completion::source_reusable;
  return transfer(self,
                  {Use::source, signal_of(note, counter, amount), !note.is_none(), priority_of(priority), completion},
                  local, remote, after)
      .timed_from(called_at);
}

PyFuture read_from(EndpointSelf self, nb::handle local, nb::handle remote, nb::handle note,
                   const PyRemoteSlice* counter, std::uint64_t amount, nb::handle priority, nb::handle after) {
  const Clock::time_point called_at = Clock::now();
  return transfer(self, {Use::destination, signal_of(note, counter, amount), !note.is_none(), priority_of(priority)},
                  local, remote, after)
      .timed_from(called_at);
}

PyFuture notify(EndpointSelf self, nb::handle note, bool is_visible) {
  const Completion completion = is_visible ? Completion::visible_at_target : Completion::source_reusable;
  return post(self, Role::one_sided, {}, {},
              [bytes = note_of(note), completion](const Endpoint& peer) { return peer.notify(bytes, completion); });
}

PyFuture send_to(EndpointSelf self, std::uint64_t tag, nb::handle payload, bool is_sync, nb::handle priority,
                 nb::handle after) {
  LocalArgument local{payload, Use::source};
  return post(self, Role::plain, stream_for(after, local.busy_stream), std::move(local.keep),
              [tag, is_sync, chosen = priority_of(priority), bytes = std::move(local.bytes)](const Endpoint& peer) {
                return at_priority(chosen, peer, [&](const Endpoint& to) {
                  return is_sync ? to.send_sync(Tag{tag}, bytes.buffer()) : to.send(Tag{tag}, bytes.buffer());
                });
              });
}

PyFuture send_active_to(EndpointSelf self, std::uint16_t id, nb::handle header, nb::handle payload, nb::handle priority,
                        nb::handle after) {
  LocalArgument local{payload, Use::source};
  return post(self, Role::plain, stream_for(after, local.busy_stream), std::move(local.keep),
              [id, chosen = priority_of(priority), head = copy_of(header, "the header"),
               bytes = std::move(local.bytes)](const Endpoint& peer) {
                return at_priority(chosen, peer,
                                   [&](const Endpoint& to) { return to.send_active(id, head, bytes.buffer()); });
              });
}

template <auto operation, class... Numbers>
PyFuture apply_atomic(EndpointSelf self, const PyRemoteSlice& word, Numbers... numbers) {
  return post(self, Role::one_sided, {}, {}, [slice = word.slice, ... values = word_of(numbers)](const Endpoint& peer) {
    return (peer.*operation)(slice, values...);
  });
}

}  // namespace

PyEndpoint::PyEndpoint(PyWorker& owner, Endpoint endpoint)
    : worker(owner),
      worker_object_(owner.self()),
      endpoint_(std::move(endpoint)),
      place_(owner.endpoints_.emplace(get().name(), this)) {}

PyEndpoint::~PyEndpoint() {
  worker.endpoints_.erase(place_);
  if (worker.latest_source_ == this) worker.latest_source_ = nullptr;
}

void bind_endpoint(nb::module_& module) {
  const auto flush = [](const Endpoint& peer) { return peer.flush(); };
  const auto close = [](const Endpoint& peer) { return peer.close(); };
  nb::class_<PyEndpoint>(module, "Endpoint")
      .def("send", send_to, "tag"_a, "payload"_a, nb::kw_only(), "sync"_a = false, "priority"_a = nb::none(),
           "after"_a = nb::none())
      .def(
          "receive",
          [](const PyEndpoint& self, std::optional<std::uint64_t> tag, nb::handle into, nb::handle after) {
            return self.worker.receive((tag ? Match{Tag{*tag}} : Match::any()).from(self.get()), into, after);
          },
          "tag"_a = nb::none(), "into"_a = nb::none(), nb::kw_only(), "after"_a = nb::none())
      .def("send_active", send_active_to, "id"_a, "header"_a, "payload"_a = nb::bytes{""}, nb::kw_only(),
           "priority"_a = nb::none(), "after"_a = nb::none())
      .def("put", put_to, "local"_a, "remote"_a = nb::none(), nb::kw_only(), "note"_a = nb::none(),
           "counter"_a.none() = nb::none(), "amount"_a = 1, "visible"_a = false, "priority"_a = nb::none(),
           "after"_a = nb::none())
      .def("read", read_from, "local"_a, "remote"_a = nb::none(), nb::kw_only(), "note"_a = nb::none(),
           "counter"_a.none() = nb::none(), "amount"_a = 1, "priority"_a = nb::none(), "after"_a = nb::none())
      .def("notify", notify, "note"_a, nb::kw_only(), "visible"_a = false)
      .def("fetch_add", apply_atomic<&Endpoint::fetch_add, nb::handle>, "word"_a, "amount"_a)
      .def("swap", apply_atomic<&Endpoint::swap, nb::handle>, "word"_a, "value"_a)
      .def("compare_swap", apply_atomic<&Endpoint::compare_swap, nb::handle, nb::handle>, "word"_a, "expected"_a,
           "desired"_a)
      .def("flush", [flush](EndpointSelf self) { return post(self, Role::flush, {}, {}, flush); })
      .def("close", [close](EndpointSelf self) { return post(self, Role::plain, {}, {}, close); })
      .def("closed", [](const PyEndpoint& self) { return PyFuture{self.get().closed(), nb::find(self), Role::wait}; })
      .def_prop_ro("name", [](const PyEndpoint& self) { return self.get().name(); })
      .def_prop_ro("peer_name", [](const PyEndpoint& self) { return self.get().peer_name(); })
      .def_prop_ro("alive", [](const PyEndpoint& self) { return self.get().alive(); })
      .def("explain",
           [](const PyEndpoint& self) {
             const Endpoint& endpoint = self.get();
             return text_of(without_gil([&] { return endpoint.explain(); }));
           })
      .def("metrics", [](EndpointSelf self) { return to_python(metrics_of(self.h)); })
      .def("__repr__", [](const PyEndpoint& self) { return "<weft.Endpoint " + self.get().name() + ">"; });
}

}  // namespace weft::python
