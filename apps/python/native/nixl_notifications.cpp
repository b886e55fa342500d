// Packing notifications, and handing each peer's over in the order of their notes.
#include "nixl_notifications.hpp"

#include <cstring>
#include <list>
#include <thread>

#include "worker.hpp"

namespace weft::python::nixl {
namespace {

struct NoteHeader {
  std::uint64_t token, tag;
};

/// `_Inbox`
class Inbox {
 public:
  Inbox(nb::pointer_and_handle<PyWorker> worker, std::uint64_t token) : worker_(nb::borrow(worker.h)), token_(token) {}

  nb::dict take() {
    collect();
    return std::exchange(arrived_, nb::dict{});
  }

  void collect() {
    // Another thread may have given up the GIL with earlier notes in its hands.
    for (; is_collecting_; without_gil([] { std::this_thread::yield(); })) birth_.refuse_if_inherited();
    is_collecting_ = true;
    const std::unique_ptr<bool, void (*)(bool*)> ending{&is_collecting_, [](bool* flag) { *flag = false; }};
    for (const Note& note : worker_of(worker_).take_notes()) accept(note);
    std::erase_if(waiting_, [&](auto& each) { return hand_over(each); });
  }

 private:
  /// A peer's notifications from a large one on: each is bytes, or the `weft.Future` of its message.
  struct Backlog {
    nb::object source;
    std::deque<nb::object> items;
  };

  void accept(const Note& note) {
    NoteHeader header{};
    if (note.bytes().size() >= sizeof header) std::memcpy(&header, note.bytes().data(), sizeof header);
    if (header.token != token_) return static_cast<void>(note.source.close());
    auto backlog = std::ranges::find(
        waiting_, note.source, [](const Backlog& each) -> const Endpoint& { return endpoint_of(each.source).get(); });
    const nb::bytes content = bytes_of(note.bytes().subspan(sizeof header));
    if (backlog == waiting_.end() && header.tag == 0) return add(note.source, content);
    PyWorker& worker = worker_of(worker_);
    if (backlog == waiting_.end()) backlog = waiting_.insert(backlog, {worker.to_python(note.source), {}});
    if (header.tag == 0) return backlog->items.push_back(content);
    const Match match = Match{Tag{header.tag}}.from(note.source);
    backlog->items.push_back(nb::cast(PyFuture{worker.open()->receive(match), worker_, Role::wait}));
  }

  /// Says whether that was all.
  bool hand_over(Backlog& backlog) {
    static constinit FromPackage content_of{"weft.nixl._notifications", "content_of"};
    while (!backlog.items.empty()) {
      auto* future = bound<PyFuture>(backlog.items.front());
      if (future != nullptr && !future->poll(0)) return false;
      const nb::object content =
          future != nullptr ? content_of(backlog.items.front(), backlog.source) : backlog.items.front();
      if (!content.is_none()) add(endpoint_of(backlog.source).get(), content);
      backlog.items.pop_front();
    }
    return true;
  }

  void add(const Endpoint& source, nb::handle notification) {
    if (!name_.is_valid() || source.peer_name() != name_in_utf8_) name_ = text_of(name_in_utf8_ = source.peer_name());
    if (PyObject* const known = PyDict_GetItem(arrived_.ptr(), name_.ptr()))
      return nb::borrow<nb::list>(known).append(notification);
    nb::list first;
    first.append(notification);
    arrived_[name_] = first;
  }

  nb::object worker_;
  std::uint64_t token_;
  nb::dict arrived_;
  std::list<Backlog> waiting_;
  std::string name_in_utf8_;  // Of the latest sender.
  nb::object name_;
  bool is_collecting_ = false;
  Birth birth_;
};

}  // namespace

PackedNote::PackedNote(nb::handle endpoint, std::uint64_t token, const nb::bytes& notification) {
  static constinit std::uint64_t latest_tag = 0;
  const std::string_view content{notification.c_str(), notification.size()};
  const bool fits = sizeof(NoteHeader) + content.size() <= Signal::max_note_size;
  const NoteHeader header{token, fits ? 0 : ++latest_tag};
  bytes.reserve(sizeof header + (fits ? content.size() : 0));
  bytes.append(reinterpret_cast<const char*>(&header), sizeof header).append(fits ? content : "");
  if (fits) return;
  message = nb::cast(PyFuture{endpoint_of(endpoint).get().send(Tag{header.tag}, content), nb::borrow(endpoint),
                              Role::plain, std::make_shared<const nb::object>(notification)});
}

void bind_inbox(nb::module_& module) {
  nb::class_<Inbox>(module, "_Inbox")
      .def(nb::init<nb::pointer_and_handle<PyWorker>, std::uint64_t>(), "worker"_a, "token"_a)
      .def("take", &Inbox::take)
      .def("collect", &Inbox::collect);
}

}  // namespace weft::python::nixl
