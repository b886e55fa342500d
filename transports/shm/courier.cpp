// The letters of an shm lane's Unix socket.
#include "transports/shm/courier.hpp"

#include <fcntl.h>

#include <cerrno>

#include "transports/shm/unix_socket.hpp"

namespace weft::detail::shm {
namespace {
/// A peer asks once for each file, and can map far fewer than this.
constexpr std::size_t most_letters_waiting = 65'536;
}  // namespace

Courier::Courier(const Environment& environment, const PeerLink& link, PeerMemory& memory, Callback on_arrival)
    : keys_(environment.domain.keys),
      link_(link),
      memory_(memory),
      their_armed_(link.theirs().armed),
      socket_watch_(environment.loop, link.socket(), on_arrival) {
  socket_watch_.await_readable();
}

void Courier::ring_doorbell() noexcept {
  // If the socket is full, the peer has something to wake up to already.
  if (their_armed_.exchange(0) != 0) send_message(link_.socket(), bytes_of(Letter{}));
}

void Courier::ask_for(std::uint64_t file, const Handle& key) {
  if (memory_.state_of(file) != PeerMemory::FileState::unknown) return;
  memory_.set_state(file, PeerMemory::FileState::asked_for);
  send({Letter::Kind::request, file, key});
}

void Courier::give(const RegionState& region) {
  if (given_.contains(region.file_id())) return;
  std::erase_if(given_, [&](std::uint64_t file) { return !keys_.public_table().is_live(file); });
  given_.insert(region.file_id());
  send({Letter::Kind::file, region.file_id(), {}}, region.file());
}

/// False if the socket is full. A file that cannot be attached is announced without it, so the peer falls back.
bool Courier::try_send(const Letter& letter, int descriptor) const {
  if (descriptor >= 0) {
    if (send_message(link_.socket(), bytes_of(letter), {&descriptor, 1})) return true;
    if (errno == EAGAIN) return false;
  }
  return send_message(link_.socket(), bytes_of(letter)) || errno != EAGAIN;
}

void Courier::send(const Letter& letter, int descriptor) {
  if (backlog_.empty() && try_send(letter, descriptor)) return;
  backlog_.push_back({letter, Fd{descriptor < 0 ? -1 : ::fcntl(descriptor, F_DUPFD_CLOEXEC, 0)}});
  socket_watch_.await_writable();
}

bool Courier::receive() {
  const auto stuck = std::ranges::find_if(
      backlog_, [&](const Outgoing& waiting) { return !try_send(waiting.letter, waiting.descriptor.get()); });
  backlog_.erase(backlog_.begin(), stuck);
  if (!backlog_.empty()) socket_watch_.await_writable();

  for (unsigned budget = 256; budget != 0; --budget) {
    Letter letter{};
    const Received received = receive_message(link_.socket(), std::as_writable_bytes(std::span{&letter, 1}));
    if (received.status == Received::Status::ended) return false;
    if (received.status == Received::Status::empty) break;
    if (received.size != sizeof letter || letter.kind > Letter::Kind::refusal) {
      news_.offence = "sent a letter that is cut short, or of an unknown kind";
    } else if (letter.kind == Letter::Kind::request && backlog_.size() >= most_letters_waiting) {
      news_.offence = "goes on asking for memory, and has left more answers unread than the limit";
    } else {
      handle(letter, received.descriptors[0]);
    }
  }
  socket_watch_.await_readable();
  return true;
}

void Courier::handle(const Letter& letter, const Fd& descriptor) {
  switch (letter.kind) {
    case Letter::Kind::doorbell:
      return;
    case Letter::Kind::request: {
      const KeyTable::Pin pin{keys_, letter.key, Access::none};
      if (pin && pin->shared != nullptr && pin->shared->file_id() == letter.file) return give(*pin->shared);
      return send({Letter::Kind::refusal, letter.file, letter.key});
    }
    case Letter::Kind::file:
      if (std::string failure = memory_.add_file(letter.file, descriptor); !failure.empty()) {
        news_.failures.push_back(std::move(failure));
      }
      break;
    case Letter::Kind::refusal:
      if (memory_.state_of(letter.file) != PeerMemory::FileState::asked_for) break;
      memory_.set_state(letter.file, PeerMemory::FileState::unknown);
      news_.refused_keys.push_back(letter.key);
      break;
  }
  news_.has_answers = true;
}

}  // namespace weft::detail::shm
