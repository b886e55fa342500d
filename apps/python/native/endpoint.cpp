// Binds the endpoint: each operation turns its arguments into C++ values, and keeps Python's memory in its future.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "worker.hpp"

namespace weft::python {
namespace {

using EndpointSelf = nb::pointer_and_handle<PyEndpoint>;

/// `start(endpoint)` may run late and on another thread, so it must hold nothing of Python's.
template <class Start>
PyFuture post(EndpointSelf self, Role role, Stream stream, Keep keep, Start start) {
  const PyEndpoint& peer = *self.p;
  const Endpoint& endpoint = peer.get();
  if (!stream && peer.line->is_empty()) return {start(endpoint), nb::borrow(self.h), role, std::move(keep)};
  return {peer.worker.in_order(peer.line, stream, [endpoint, start = std::move(start)] { return start(endpoint); }),
          nb::borrow(self.h), role, std::move(keep)};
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

/// Fills `keep`, and gives the elements of `[(local, remote), ...]`.
std::vector<Element> elements_of(nb::handle pairs, std::vector<Keep>& keep) {
  if (PyObject_CheckBuffer(pairs.ptr()) != 0 || nb::isinstance<PyPages<Slice>>(pairs))
    throw nb::type_error("the remote side is missing");
  std::vector<Element> elements;
  elements.reserve(nb::len_hint(pairs));
  for (const nb::handle pair : pairs) {
    const auto side = [&](Py_ssize_t at) { return nb::handle{PySequence_Fast_GET_ITEM(pair.ptr(), at)}; };
    const bool is_pair = (PyTuple_Check(pair.ptr()) || PyList_Check(pair.ptr())) && nb::len(pair) == 2;
    const auto* local = is_pair ? bound<PySlice>(side(0)) : nullptr;
    const auto* remote = is_pair ? bound<PyRemoteSlice>(side(1)) : nullptr;
    if (local == nullptr || remote == nullptr) {
      const std::string which = std::to_string(elements.size());
      throw nb::type_error(("element " + which + " is not a pair of a Slice and a RemoteSlice").c_str());
    }
    elements.emplace_back(local->get(), remote->slice);
    if (keep.empty() || keep.back() != local->memory) keep.push_back(local->memory);
  }
  return elements;
}

/// A put or a read, in any of its three forms.
struct Transfer {
  Use use;
  Signal signal;
  Completion completion = Completion::source_reusable;

  template <class... Sides>
  Future<Timing> operator()(const Endpoint& peer, const Sides&... sides) const {
    return (use == Use::source ? peer.put(sides..., signal, completion) : peer.read(sides..., signal)).timing();
  }
};

PyFuture transfer(EndpointSelf self, const Transfer& move, nb::handle local, nb::handle remote, nb::handle after) {
  if (const auto* theirs = bound<PyRemoteSlice>(remote)) {
    LocalArgument argument{local, move.use};
    return post(self, Role::one_sided, stream_for(after, argument.busy_stream), std::move(argument.keep),
                [move, bytes = std::move(argument.bytes), slice = theirs->slice](const Endpoint& peer) {
                  return move(peer, bytes.buffer(), slice);
                });
  }
  const auto* mine = bound<PyPages<Slice>>(local);
  if (const auto* theirs = bound<PyPages<RemoteSlice>>(remote); mine != nullptr && theirs != nullptr) {
    return post(self, Role::one_sided, stream_for(after), mine->memories,
                [move, here = mine->chosen, there = theirs->chosen](const Endpoint& peer) {
                  return move(peer, here->pages(), there->pages());
                });
  }
  if (!remote.is_none()) {
    throw nb::type_error(
        "the two sides are a buffer and a RemoteSlice, or the pages of a PageTable and those of a RemotePageTable");
  }
  const auto keep = std::make_shared<std::vector<Keep>>();
  std::vector<Element> elements = elements_of(local, *keep);
  return post(self, Role::one_sided, stream_for(after), keep,
              [move, list = std::move(elements)](const Endpoint& peer) { return move(peer, list); });
}

PyFuture put_to(EndpointSelf self, nb::handle local, nb::handle remote, nb::handle note, const PyRemoteSlice* counter,
                std::uint64_t amount, bool is_visible, nb::handle after) {
  const Clock::time_point called_at = Clock::now();
  const Completion completion = is_visible ? Completion::visible_at_target : Completion::source_reusable;
  return transfer(self, {Use::source, signal_of(note, counter, amount), completion}, local, remote, after)
      .timed_from(called_at);
}

PyFuture read_from(EndpointSelf self, nb::handle local, nb::handle remote, nb::handle note,
                   const PyRemoteSlice* counter, std::uint64_t amount, nb::handle after) {
  const Clock::time_point called_at = Clock::now();
  return transfer(self, {Use::destination, signal_of(note, counter, amount)}, local, remote, after)
      .timed_from(called_at);
}

PyFuture notify(EndpointSelf self, nb::handle note, bool is_visible) {
  const Completion completion = is_visible ? Completion::visible_at_target : Completion::source_reusable;
  return post(self, Role::one_sided, {}, {},
              [bytes = note_of(note), completion](const Endpoint& peer) { return peer.notify(bytes, completion); });
}

PyFuture send_to(EndpointSelf self, std::uint64_t tag, nb::handle payload, bool is_sync, nb::handle after) {
  LocalArgument local{payload, Use::source};
  return post(self, Role::plain, stream_for(after, local.busy_stream), std::move(local.keep),
              [tag, is_sync, bytes = std::move(local.bytes)](const Endpoint& peer) {
                return is_sync ? peer.send_sync(Tag{tag}, bytes.buffer()) : peer.send(Tag{tag}, bytes.buffer());
              });
}

PyFuture send_active_to(EndpointSelf self, std::uint16_t id, nb::handle header, nb::handle payload, nb::handle after) {
  LocalArgument local{payload, Use::source};
  return post(self, Role::plain, stream_for(after, local.busy_stream), std::move(local.keep),
              [id, head = copy_of(header, "the header"), bytes = std::move(local.bytes)](const Endpoint& peer) {
                return peer.send_active(id, head, bytes.buffer());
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
      .def("send", send_to, "tag"_a, "payload"_a, nb::kw_only(), "sync"_a = false, "after"_a = nb::none())
      .def(
          "receive",
          [](const PyEndpoint& self, std::optional<std::uint64_t> tag, nb::handle into, nb::handle after) {
            return self.worker.receive((tag ? Match{Tag{*tag}} : Match::any()).from(self.get()), into, after);
          },
          "tag"_a = nb::none(), "into"_a = nb::none(), nb::kw_only(), "after"_a = nb::none())
      .def("send_active", send_active_to, "id"_a, "header"_a, "payload"_a = nb::bytes{""}, nb::kw_only(),
           "after"_a = nb::none())
      .def("put", put_to, "local"_a, "remote"_a = nb::none(), nb::kw_only(), "note"_a = nb::none(),
           "counter"_a.none() = nb::none(), "amount"_a = 1, "visible"_a = false, "after"_a = nb::none())
      .def("read", read_from, "local"_a, "remote"_a = nb::none(), nb::kw_only(), "note"_a = nb::none(),
           "counter"_a.none() = nb::none(), "amount"_a = 1, "after"_a = nb::none())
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
