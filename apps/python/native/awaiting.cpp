// When a task waits for its operation itself, and when it lets the loop run. `_asyncio.py` has the way through the
// loop.
#include "awaiting.hpp"

namespace weft::python {
namespace {

/// `_asyncio.overdue`, from the first `await` on. It is nearly always empty.
constinit PyObject* overdue_tasks = nullptr;

/// How a thread's tasks treat its loop while that has no callback due. Its sockets and timers still wait for a turn.
class Manners {
 public:
  /// Waits for the operation, which saves a wake-up. Each wait in vain doubles the awaits that go without one.
  bool sees_end_of(PyFuture& future) {
    if (future.done()) return true;
    if (to_skip_ > 0) return --to_skip_, false;
    const bool is_done = future.done(Seconds{longest_wait}.count());
    skipped_ = is_done ? skipped_ / 2 : std::min(2 * skipped_ + 1, most_skipped);
    to_skip_ = is_done ? 0 : skipped_;
    return is_done;
  }
  [[nodiscard]] bool may_go_on() const noexcept { return Clock::now() - turned_at_ < longest_run; }
  void note_turn() noexcept { turned_at_ = Clock::now(); }

 private:
  static constexpr std::chrono::microseconds longest_wait{100}, longest_run{500};
  static constexpr unsigned most_skipped = 256;

  unsigned skipped_ = 0, to_skip_ = 0;
  Clock::time_point turned_at_;
};
constinit thread_local Manners manners;

/// The running task, if its loop has nothing else due. Only asyncio's own loops tell.
nb::object lone_task() {
  static constinit FromPackage running_loop{"asyncio", "_get_running_loop"}, current_task{"asyncio", "current_task"};
  static constinit Name due_field{"_ready"};
  const nb::object loop = running_loop();
  const nb::object due = nb::getattr(loop, due_field.interned(), nb::none());
  return !due.is_none() && nb::len(due) == 0 ? current_task(loop) : nb::none();
}

bool is_being_cancelled(nb::handle task) {
  static constinit Name requests{"cancelling"};
  return nb::cast<long>(task.attr(requests.interned())()) != 0;
}

/// An iterator that ends at once, with a value.
struct Finished {
  nb::object value;

  static PyObject* end(PyObject* self) {
    PyObject* const result = nb::inst_ptr<Finished>(self)->value.ptr();
    if (result == Py_None) return nullptr;
    const nb::object stop = nb::steal(PyObject_CallFunctionObjArgs(PyExc_StopIteration, result, nullptr));
    if (stop.is_valid()) PyErr_SetObject(PyExc_StopIteration, stop.ptr());
    return nullptr;
  }
};

void prepare_to_await(const PyFuture& future) {
  static constinit FromPackage overdue{"weft._asyncio", "overdue"};
  future.refuse_if_undriven();
  overdue_tasks = overdue.get().ptr();
}

using FutureSelf = nb::pointer_and_handle<PyFuture>;

nb::object steps_of(FutureSelf self) {
  static constinit FromPackage until_done{"weft._asyncio", "until_done"};
  prepare_to_await(*self.p);
  const nb::object task = lone_task();
  const bool may_skip_loop = !task.is_none() && !is_being_cancelled(task);  // Asked while the operation runs.
  if (may_skip_loop && manners.sees_end_of(*self.p) && self.p->has_succeeded() && manners.may_go_on())
    return nb::cast(Finished{self.p->wait({})});
  return until_done(self.h);
}

nb::object step_as_task(FutureSelf self, nb::handle error) {
  static constinit FromPackage step{"weft._asyncio", "step"};
  prepare_to_await(*self.p);
  if (error.is_none() && !lone_task().is_none()) manners.sees_end_of(*self.p);
  return step(self.h, error);
}

}  // namespace

bool is_cancel_overdue() {
  static constinit FromPackage is_overdue{"weft._asyncio", "is_overdue"};
  return overdue_tasks != nullptr && PySet_Size(overdue_tasks) != 0 && is_overdue().ptr() == Py_True;
}

PyFuture never_started() {
  return {Future<void>{Error{Errc::cancelled, "the operation was not started, as its task has been cancelled"}}, {}};
}

void bind_awaiting(nb::module_& module, nb::class_<PyFuture>& future) {
  static const std::array<PyType_Slot, 3> slots{{{Py_tp_iter, reinterpret_cast<void*>(PyObject_SelfIter)},
                                                 {Py_tp_iternext, reinterpret_cast<void*>(Finished::end)},
                                                 {}}};
  nb::class_<Finished>(module, "_Finished", nb::type_slots(slots.data())).inc_ref();
  nb::delattr(module, "_Finished");
  module.def("_note_turn", [] { manners.note_turn(); });
  future.def("__await__", steps_of)
      .def(
          "send", [](FutureSelf self, nb::handle /*value*/) { return step_as_task(self, nb::none()); },
          "value"_a.none())
      .def("throw", step_as_task, "error"_a)
      .def("close", &PyFuture::cancel);
}

}  // namespace weft::python
