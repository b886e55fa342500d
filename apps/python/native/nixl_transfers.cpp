// A transfer's way from its handle's making to its release, and the parts of an agent that it needs.
//
// Another thread may get the GIL whenever one of these waits or lets go of an object. So they work on copies of the
// fields that it could change.
#include <nanobind/stl/string.h>

#include <set>

#include "nixl_notifications.hpp"
#include "nixl_payload.hpp"
#include "worker.hpp"

namespace weft::python::nixl {
namespace {

PyFuture& future_in(nb::handle object) { return *nb::inst_ptr<PyFuture>(object); }

/// Before Python 3.12, making an object may start a collection, whose finalisers may give up the GIL.
class WithoutCollections {
 public:
  WithoutCollections() = default;
  WithoutCollections(const WithoutCollections&) = delete;
  WithoutCollections& operator=(const WithoutCollections&) = delete;
  ~WithoutCollections() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  bool was_enabled_ = PyGC_Disable() != 0;
};

/// `_Peer`, the base of `_backend.RemoteAgent`.
struct RemoteAgent {
  RemoteAgent(const nb::str& its_name, std::uint64_t its_token, nb::pointer_and_handle<PyEndpoint> its_endpoint)
      : name(its_name), token(its_token), endpoint(nb::borrow(its_endpoint.h)), memory(nb::repr(name).c_str()) {}

  static RemoteAgent& in(nb::handle object) { return *nb::inst_ptr<RemoteAgent>(object); }
  void check_valid() const {
    if (is_valid) return;
    raise_as("nixlNotFoundError", std::string{"the agent "} + nb::repr(name).c_str() +
                                      " has been removed or lost since this handle was made");
  }

  nb::str name;
  std::uint64_t token;
  nb::object endpoint;
  AddressMap memory;
  bool is_valid = true;
};

/// `_Mover`, the base of `_backend.Backend`.
struct Mover {
  /// One of the agent's own transfers, which `deregister` has to know of even if its handle was dropped.
  struct Posted {
    nb::object future;
    std::shared_ptr<const Payload> payload;
  };

  static Mover& in(nb::handle object) { return *nb::inst_ptr<Mover>(object); }

  void remember(Posted latest) {
    const auto is_running = [](const Posted& each) { return !future_in(each.future).has_finished(); };
    if (!posted.empty() && !is_running(posted.back())) return std::swap(posted.back(), latest);
    posted.push_back(std::move(latest));
    if (posted.size() < sift_at) return;
    const auto ended = std::partition(posted.begin(), posted.end(), is_running);
    const std::vector<Posted> dropped{std::move_iterator{ended}, std::move_iterator{posted.end()}};
    posted.erase(ended, posted.end());
    sift_at = 2 * posted.size() + 8;
  }

  [[nodiscard]] nb::list transfers_in(nb::handle extents) const {
    std::set<Extent> wanted;
    for (const nb::handle extent : extents) wanted.insert(Extent::of(extent));
    nb::list futures;
    for (const auto& [future, payload] : std::vector{posted}) {
      const auto is_wanted = [&](const Extent& extent) { return wanted.contains(extent); };
      if (!future_in(future).has_finished() && std::ranges::any_of(payload->extents(), is_wanted))
        futures.append(future);
    }
    return futures;
  }

  AddressMap memory{"this agent"};
  nb::dict peers;
  std::vector<Posted> posted;
  std::size_t sift_at = 0;
};

using MoverSelf = nb::pointer_and_handle<Mover>;

template <class... Arguments>
nb::object call_method(nb::handle object, const char* name, const Arguments&... arguments) {
  static constinit FromPackage call{"operator", "call"};
  return call(nb::getattr(object, name), arguments...);
}

nb::object peer_named(MoverSelf self, nb::handle name) {
  PyObject* const known = PyUnicode_CheckExact(name.ptr()) ? PyDict_GetItem(self.p->peers.ptr(), name.ptr()) : nullptr;
  return known != nullptr ? nb::borrow(known) : call_method(self.h, "remote", name);
}

[[noreturn]] void raise_failure(nb::handle backend, nb::handle peer, const nb::object& error) {
  const nb::object exception = call_method(backend, "failure", peer, error);
  PyException_SetCause(exception.ptr(), error.inc_ref().ptr());
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error{};
}

void send_notification(MoverSelf self, nb::handle name, nb::handle message) {
  const nb::bytes notification = as_bytes(message);
  const nb::object remote = peer_named(self, name);
  const RemoteAgent& peer = RemoteAgent::in(remote);
  try {
    const Endpoint& endpoint = endpoint_of(peer.endpoint).get();
    const PackedNote note{peer.endpoint, peer.token, notification};
    Future<void> sent = endpoint.notify(note.bytes);
    if (!endpoint.alive()) PyFuture{std::move(sent), peer.endpoint}.wait({});
  } catch (const Exception& failure) {
    raise_failure(self.h, remote, exception_for(failure.error()));
  }
}

/// `nixl_xfer_handle`: one operation of Weft's, which may be posted again once it has ended.
class Handle {
 public:
  /// What a release lets go of.
  struct Job {
    nb::object backend, peer;
    std::shared_ptr<const Payload> payload;
    bool is_read;
    nb::bytes notification;
    nb::object future{}, large_notification{};
    Clock::time_point started_at{}, posted_at{};
  };

  Handle(nb::handle owner, nb::handle name, Job job)
      : agent(nb::borrow(owner)), backend_name(nb::borrow(name)), job_(std::make_shared<Job>(std::move(job))) {}

  nb::handle post(nb::handle message) {
    const nb::bytes notification = as_bytes(message);
    const std::shared_ptr<Job> job = live();
    const RemoteAgent& peer = RemoteAgent::in(job->peer);
    Mover& mover = Mover::in(job->backend);
    peer.check_valid();
    if (job->future.is_valid() && !future_in(job->future).has_finished())
      raise_as("nixlRepostActiveError", "the transfer is still in progress");
    if (notification.size() != 0) job->notification = notification;
    const std::pair earlier{std::move(job->future), std::move(job->large_notification)};
    job->started_at = Clock::now();
    // The GIL is held from this check until the transfer is remembered, so a deregistration cannot miss it.
    if (!job->payload->is_surely_in(mover.memory)) {
      for (const Extent& extent : job->payload->extents()) {
        if (!mover.memory.has(extent)) raise_as("nixlNotFoundError", extent.text() + " are not registered");
      }
    }
    try {
      const Endpoint& endpoint = endpoint_of(peer.endpoint).get();
      const bool was_alive = endpoint.alive();
      const nb::object future = job->future = start(*job, peer, endpoint);
      mover.remember({future, job->payload});
      if (!was_alive) future_in(future).await_verdict();
    } catch (const Exception& failure) {
      fail(*job, exception_for(failure.error()));
    }
    job->posted_at = Clock::now();
    return state();
  }

  nb::handle state() {
    static constinit Name done{"DONE"}, in_progress{"PROC"};
    return is_done(*live()) ? done.interned() : in_progress.interned();
  }

  void wait(double seconds_since_post) {
    const std::shared_ptr<Job> job = live();
    for (const nb::object& future : {job->future, job->large_notification}) {
      const double left = seconds_since_post - Seconds{Clock::now() - job->started_at}.count();
      if (!future.is_valid() || left <= 0 || !future_in(future).done(left) || !future_in(future).error().is_none())
        return;
    }
  }

  /// The fields of a `nixlXferTelemetry`, or none before the end.
  nb::tuple telemetry() {
    const std::shared_ptr<Job> job = live();
    const nb::object future = job->future;
    if (!is_done(*job)) return {};
    const auto in_us = [](Clock::duration time) { return std::chrono::floor<std::chrono::microseconds>(time).count(); };
    const Transferred moved = future_in(future).transferred();
    return nb::make_tuple(in_us(job->started_at.time_since_epoch()), in_us(job->posted_at - job->started_at),
                          in_us(std::max(moved.finished_at, job->posted_at) - job->started_at), moved.bytes,
                          job->payload->descriptors());
  }

  void check_peer() const { RemoteAgent::in(live()->peer).check_valid(); }

  /// Returns only when the local memory is free, since an engine then gives the blocks to another request.
  void release() {
    // NIXL finishes small transfers inside `transfer`, so programs release them at once and expect them to arrive.
    constexpr double grace_seconds = 0.01;
    if (const std::shared_ptr<Job> job = job_; job && job->future.is_valid()) {
      const nb::object held = job->future;
      PyFuture& future = future_in(held);
      if (!future.done(grace_seconds)) {
        future.cancel();
        future.done(for_ever.count());
      }
      if (!future.error().is_none()) withdraw_notification(*job);
    }
    job_.reset();
    const nb::object last = std::move(agent);
  }
  [[nodiscard]] bool is_released() const noexcept { return !job_; }

  nb::object agent;  ///< The worker is closed when its agent goes.
  nb::object backend_name;

 private:
  [[nodiscard]] std::shared_ptr<Job> live() const {
    if (!job_) raise_as("nixlInvalidParamError", "the transfer's handle has been released");
    return job_;
  }

  static nb::object start(Job& job, const RemoteAgent& peer, const Endpoint& endpoint) {
    const WithoutCollections uninterrupted;
    Signal signal;
    if (job.notification.size() != 0) {
      PackedNote note{peer.endpoint, peer.token, job.notification};
      job.large_notification = std::move(note.message);
      signal = Signal::note(note.bytes);
    }
    Future<Timing> moved = job.payload->move(endpoint, job.is_read, signal).timing();
    return nb::cast(PyFuture{std::move(moved), peer.endpoint, Role::plain, job.payload}.timed_from(job.started_at));
  }

  static bool is_done(const Job& job) {
    if (!job.future.is_valid()) raise_as("nixlNotPostedError", "the transfer has not been posted");
    // A large notification needs this process until its receiver has fetched it.
    for (const nb::object& future : {job.future, job.large_notification}) {
      if (!future.is_valid()) break;
      if (!future_in(future).poll(0)) return false;
      if (const nb::object error = future_in(future).error(); !error.is_none()) fail(job, error);
    }
    return true;
  }

  static void withdraw_notification(const Job& job) {
    if (job.large_notification.is_valid()) future_in(job.large_notification).cancel();
  }
  [[noreturn]] static void fail(const Job& job, const nb::object& error) {
    withdraw_notification(job);
    raise_failure(job.backend, job.peer, error);
  }

  std::shared_ptr<Job> job_;
};

/// A program may keep handles in its subclass of the agent, and the collector has to see that cycle.
int visit_agent(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<Handle>(self)->agent.ptr());
  return 0;
}

Handle handle_of_lists(MoverSelf self, nb::handle agent, nb::handle backend_name, bool is_read, nb::handle local_list,
                       nb::handle remote_list, nb::handle name, nb::handle message) {
  const nb::bytes notification = as_bytes(message);
  const Descriptors local{local_list}, remote{remote_list};
  require_equal_lengths(local, remote);
  const nb::object peer = peer_named(self, name);
  try {
    auto payload = payload_of(local, self.p->memory, remote, RemoteAgent::in(peer).memory);
    return {agent, backend_name, {nb::borrow(self.h), peer, std::move(payload), is_read, notification}};
  } catch (const Exception& failure) {
    raise_as("nixlBackendError", failure.error().message());
  }
}

Handle handle_of_indices(MoverSelf self, nb::handle agent, nb::handle backend_name, bool is_read, nb::handle local_side,
                         nb::handle local_indices, nb::handle remote_side, nb::handle remote_indices,
                         nb::handle message, bool merges) {
  static constinit Name list_field{"_prepared"}, peer_field{"_remote"};
  const nb::bytes notification = as_bytes(message);
  const nb::object peer = peer_field.of(remote_side);
  const bool is_local = peer_field.of(local_side).is_none();
  Selection local{list_field.of(local_side), local_indices}, remote{list_field.of(remote_side), remote_indices};
  if (local.list.is_none() || remote.list.is_none())
    raise_as("nixlInvalidParamError", "a prepared list has been released");
  if (!is_local || peer.is_none())
    raise_as("nixlInvalidParamError", "the local list must be prepared for NIXL_INIT_AGENT, and the other for a name");
  auto payload = payload_of(std::move(local), std::move(remote), merges);
  RemoteAgent::in(peer).check_valid();
  return {agent, backend_name, {nb::borrow(self.h), peer, std::move(payload), is_read, notification}};
}

}  // namespace

void bind_transfers(nb::module_& module) {
  nb::class_<RemoteAgent>(module, "_Peer")
      .def(nb::init<const nb::str&, std::uint64_t, nb::pointer_and_handle<PyEndpoint>>(), "name"_a, "token"_a,
           "endpoint"_a)
      .def_ro("name", &RemoteAgent::name)
      .def_ro("token", &RemoteAgent::token)
      .def_ro("endpoint", &RemoteAgent::endpoint)
      .def_ro("memory", &RemoteAgent::memory)
      .def("invalidate", [](RemoteAgent& self) { self.is_valid = false; });

  static const std::array<PyType_Slot, 2> slots{{{Py_tp_traverse, reinterpret_cast<void*>(visit_agent)}, {}}};
  nb::class_<Handle> handle{module, "_Transfer", nb::type_slots(slots.data()), nb::is_weak_referenceable()};
  handle.def("_post", &Handle::post, "notification"_a.none())
      .def("_state", &Handle::state)
      .def("_wait", &Handle::wait, "seconds_since_post"_a)
      .def("_telemetry", &Handle::telemetry)
      .def("_check_peer", &Handle::check_peer)
      .def_ro("_backend_name", &Handle::backend_name)
      .def("release", &Handle::release)
      .def("__repr__", [](nb::pointer_and_handle<Handle> self) {
        return nb::str{"nixl_xfer_handle({:#x}, released={})"}.format(reinterpret_cast<std::uintptr_t>(self.h.ptr()),
                                                                      self.p->is_released());
      });
  handle.attr("__name__") = handle.attr("__qualname__") = nb::str{"nixl_xfer_handle"};

  nb::class_<Mover>(module, "_Mover")
      .def(nb::init<>())
      .def_ro("memory", &Mover::memory)
      .def_ro("_remotes", &Mover::peers)
      .def("_transfers_in", &Mover::transfers_in, "extents"_a)
      .def("notify", send_notification, "name"_a.none(), "notification"_a.none())
      .def("transfer_of_lists", handle_of_lists, "agent"_a, "backend_name"_a.none(), "is_read"_a, "local"_a.none(),
           "remote"_a.none(), "name"_a.none(), "notification"_a.none())
      .def("transfer_of_indices", handle_of_indices, "agent"_a, "backend_name"_a.none(), "is_read"_a, "local"_a,
           "local_indices"_a.none(), "remote"_a, "remote_indices"_a.none(), "notification"_a.none(), "merges"_a);
}

}  // namespace weft::python::nixl
