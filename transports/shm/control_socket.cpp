// The messages of an shm lane's Unix socket.
#include "transports/shm/control_socket.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>

#include "transports/local/unix_socket.hpp"

namespace weft::detail::shm {
namespace {
/// A peer asks once for each file, and can map far fewer than this.
constexpr std::size_t most_messages_waiting = 65'536;

/// Ringing a pipe could raise SIGPIPE. An eventfd is an anonymous inode, whose type is none or a regular file's.
bool may_be_rung(const Fd& bell) {
  struct stat status{};
  return ::fstat(bell.get(), &status) == 0 && ((status.st_mode & S_IFMT) == 0 || S_ISREG(status.st_mode));
}
}  // namespace

ControlSocket::ControlSocket(const Environment& environment, const RingLink& link, PeerMemory& memory,
                             Callback on_arrival)
    : keys_(environment.domain.keys),
      link_(link),
      memory_(memory),
      their_armed_(link.theirs().armed),
      socket_watch_(environment.loop, link.socket(), on_arrival) {}

void ControlSocket::ring_doorbell() noexcept {
  // If the socket is full, the peer has something to wake up to already.
  if (their_armed_.exchange(0) != 0) local::send_message(link_.socket(), bytes_of(ControlMessage{}));
}

// Whoever holds an eventfd can make it block for all who ring it, so only ends that trust each other share theirs.
void ControlSocket::start() {
  socket_watch_.await_readable();
  if (link_.trusts_peer() && link_.is_trusted_by_peer())
    send({ControlMessage::Kind::counter_bell, 0, {}}, keys_.counter_bell());
}

void ControlSocket::ring_counter_bell() {
  if (their_counter_bell_) return ring_event_fd(their_counter_bell_.get());
  const ControlMessage message{ControlMessage::Kind::counter_moved, 0, {}};
  if (backlog_.empty() || backlog_.back().message.kind != message.kind) send(message);
}

bool ControlSocket::ask_for(const KeyView& view, const Handle& key) {
  if (!link_.is_trusted_by_peer() && !RingLink::opens_whole_file(view)) return false;
  if (memory_.state_of(view.file()) != PeerMemory::FileState::unknown) return true;
  memory_.set_state(view.file(), PeerMemory::FileState::asked_for);
  send({ControlMessage::Kind::request, view.file(), key});
  return true;
}

void ControlSocket::send_file(const RegionState& region) {
  if (given_.contains(region.file_id())) return;
  std::erase_if(given_, [&](std::uint64_t file) { return !keys_.public_table().is_live(file); });
  given_.insert(region.file_id());
  send({ControlMessage::Kind::file, region.file_id(), {}}, region.file());
}

/// False if the socket is full. A file that cannot be attached is announced without it, so the peer falls back.
bool ControlSocket::try_send(const ControlMessage& message, int descriptor) const {
  if (descriptor >= 0) {
    if (local::send_message(link_.socket(), bytes_of(message), {&descriptor, 1})) return true;
    if (errno == EAGAIN) return false;
  }
  return local::send_message(link_.socket(), bytes_of(message)) || errno != EAGAIN;
}

void ControlSocket::send(const ControlMessage& message, int descriptor) {
  if (backlog_.empty() && try_send(message, descriptor)) return;
  backlog_.push_back({message, Fd{descriptor < 0 ? -1 : ::fcntl(descriptor, F_DUPFD_CLOEXEC, 0)}});
  socket_watch_.await_writable();
}

bool ControlSocket::receive() {
  const auto stuck = std::ranges::find_if(
      backlog_, [&](const Outgoing& waiting) { return !try_send(waiting.message, waiting.descriptor.get()); });
  backlog_.erase(backlog_.begin(), stuck);
  if (!backlog_.empty()) socket_watch_.await_writable();

  for (unsigned budget = 256; budget != 0; --budget) {
    ControlMessage message{};
    local::Received received = local::receive_message(link_.socket(), std::as_writable_bytes(std::span{&message, 1}));
    if (received.status == local::Received::Status::ended) return false;
    if (received.status == local::Received::Status::empty) break;
    if (received.size != sizeof message || message.kind > ControlMessage::Kind::counter_moved) {
      events_.violation = "sent a letter that is cut short, or of an unknown kind";
    } else if (message.kind == ControlMessage::Kind::request && backlog_.size() >= most_messages_waiting) {
      events_.violation = "goes on asking for memory, and has left more answers unread than the limit";
    } else {
      handle(message, received.descriptors[0]);
    }
  }
  socket_watch_.await_readable();
  return true;
}

void ControlSocket::handle(const ControlMessage& message, Fd& descriptor) {
  switch (message.kind) {
    case ControlMessage::Kind::doorbell:
      return;
    case ControlMessage::Kind::counter_bell:
      if (link_.trusts_peer() && may_be_rung(descriptor)) their_counter_bell_ = std::move(descriptor);
      return;
    case ControlMessage::Kind::counter_moved:
      return keys_.counter_moved();
    case ControlMessage::Kind::request: {
      const KeyTable::Pin pin{keys_, message.key, Access::none};
      if (pin && pin->shared != nullptr && pin->shared->file_id() == message.file && link_.may_give_file(*pin))
        return send_file(*pin->shared);
      return send({ControlMessage::Kind::refusal, message.file, message.key});
    }
    case ControlMessage::Kind::file:
      if (std::string failure = memory_.add_file(message.file, descriptor); !failure.empty()) {
        events_.failures.push_back(std::move(failure));
      }
      break;
    case ControlMessage::Kind::refusal:
      if (memory_.state_of(message.file) != PeerMemory::FileState::asked_for) break;
      memory_.set_state(message.file, PeerMemory::FileState::unknown);
      events_.refused_keys.push_back(message.key);
      break;
  }
  events_.has_answers = true;
}

}  // namespace weft::detail::shm
