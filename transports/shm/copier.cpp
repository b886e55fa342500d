// Checks a chunk, or a peer's request for a copy, against its key, and copies it.
#include "transports/shm/copier.hpp"

#include <cerrno>

#include "engine/support/copy.hpp"
#include "transports/net/iovecs.hpp"

namespace weft::detail::shm {
namespace {

/// No setting makes a chunk larger. Pieces may overlap, so without this one request could keep the worker for hours.
constexpr std::uint64_t largest_remote_copy = 128 * mib;

Copier::Outcome refused(Refusal refusal) { return {ChunkStatus::refused, refusal}; }
Copier::Outcome violated(ProtocolViolation violation) {
  return {.status = ChunkStatus::failed, .violation = violation};
}

iovec remote_piece(std::uint64_t address, std::uint64_t size) noexcept {
  return {reinterpret_cast<void*>(address), size};  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

std::optional<Copier::Outcome> Copier::copy(const Chunk& chunk) {
  const bool is_write = chunk.direction == Direction::write;
  const KeyView& view = memory_.find(chunk.key);
  Refusal refusal = Refusal::none;
  chunk.range.for_each([&](const Segment& segment) {
    if (refusal == Refusal::none) refusal = view.check(access_for(chunk.direction), segment.offset, segment.size);
  });
  if (refusal != Refusal::none) return refused(refusal);

  if (chunk.method == by_mapping && view.mapped == nullptr) {
    if (view.file() == 0 || memory_.state_of(view.file()) == PeerMemory::FileState::unmappable) {
      return Outcome{ChunkStatus::unusable};
    }
    control_.ask_for(view.file(), chunk.key);
    return std::nullopt;
  }

  const PeerMemory::Use use{memory_, view};
  if (!use.is_allowed()) return refused(Refusal::gone);
  Outcome outcome;
  if (chunk.method == by_mapping) {
    ListCopier copier{{.is_streaming = chunk.is_streaming}, chunk.is_streaming, ListCopier::Cold::both};
    chunk.range.for_each([&](const Segment& segment) {
      std::byte* remote = view.mapped + segment.offset;
      copier.copy(is_write ? remote : segment.local, is_write ? segment.local : remote, segment.size);
    });
    copier.finish();
    if (chunk.is_streaming) finish_streaming();
  } else {
    chunk.range.for_each([&](const Segment& segment) {
      local_.push_back({segment.local, segment.size});
      remote_.push_back(remote_piece(view.address + segment.offset, segment.size));
    });
    outcome = pull();
  }
  finish_reading();
  return is_write || use.is_allowed() ? outcome : refused(Refusal::gone);
}

Copier::Outcome Copier::pull() {
  const int error = memory_.pull(local_, remote_);
  local_.clear();
  remote_.clear();
  if (error == 0) return {};
  const bool is_forbidden = error == EPERM || error == ENOSYS || error == EACCES;
  return {ChunkStatus::unusable, Refusal::none, is_forbidden ? error : 0};
}

void Copier::write_request(std::byte* frame, const Chunk& chunk, std::size_t index, std::uint32_t ticket) noexcept {
  const bool is_mapped = chunk.method != by_pull;
  const CopyRequest request{.key = chunk.key,
                            .file = is_mapped ? chunk.shared->file_id() : 0,
                            .ticket = ticket,
                            .index = static_cast<std::uint8_t>(index),
                            .direction = chunk.direction,
                            .is_streaming = static_cast<std::uint8_t>(chunk.is_streaming),
                            .unused = 0};
  const std::uintptr_t base = is_mapped ? reinterpret_cast<std::uintptr_t>(chunk.shared->data()) : 0;
  frame = put_bytes(frame, bytes_of(request));
  chunk.range.for_each([&](const Segment& segment) {
    const CopyRequest::Piece piece{reinterpret_cast<std::uintptr_t>(segment.local) - base,
                                   {segment.offset, segment.size}};
    frame = put_bytes(frame, bytes_of(piece));
  });
}

Copier::Outcome Copier::copy_for_peer(Bytes frame) {
  CopyRequest request{};
  if (!take_shared(frame, request) || frame.size() % sizeof(CopyRequest::Piece) != 0)
    return violated("asked for a copy in a frame that is cut short");
  if (request.index >= max_remote_copies) return violated("asked for a copy under an id that is out of range");
  if (request.direction > Direction::read || (request.file == 0 && request.direction == Direction::read))
    return violated("asked for a copy in a direction that does not exist");
  static_assert(max_iovecs == 1024);
  if (frame.size() > max_iovecs * sizeof(CopyRequest::Piece))
    return violated("sent a chunk of a list above the limit of 1024 elements");
  // The file was sent ahead of the frame. Mapping it takes long, so that is done before the request is claimed,
  // after which the requester can only wait.
  if (request.file != 0 && memory_.state_of(request.file) < PeerMemory::FileState::mapped) control_.receive();

  std::atomic<std::uint64_t>& word = link_.theirs().remote_copies[request.index].state;
  std::uint64_t expected = CopyState{.phase = CopyState::posted, .ticket = request.ticket}.pack();
  // Acquire-release: either this claim or the requester's `PeerCopyRequests::take_back` succeeds, never both.
  if (!word.compare_exchange_strong(expected, CopyState{.phase = CopyState::copying, .ticket = request.ticket}.pack(),
                                    std::memory_order_acq_rel)) {
    return Outcome{};
  }
  const Outcome outcome = serve(request, frame);
  hint_release(&word);
  // Release: publishes the copy to the acquire load in `PeerCopyRequests::poll`.
  word.store(CopyState{CopyState::over, outcome.status, outcome.refusal, request.ticket}.pack(),
             std::memory_order_release);
  control_.wake_peer(Side::wake_for_progress);
  return outcome;
}

Copier::Outcome Copier::serve(const CopyRequest& request, Bytes pieces) {
  const bool is_write = request.direction == Direction::write;
  const KeyTable::Pin pin{keys_, request.key, access_for(request.direction)};
  if (!pin) return refused(pin.refusal());
  const std::span<std::byte> file = memory_.bytes_of_file(request.file);
  if (request.file != 0 && file.empty()) return {ChunkStatus::unusable};

  Outcome outcome;
  std::uint64_t total = 0;
  const bool is_streaming = request.is_streaming != 0;
  ListCopier copier{{.is_streaming = is_streaming}, is_streaming, ListCopier::Cold::both};
  for (CopyRequest::Piece piece{}; take_shared(pieces, piece);) {
    const auto [offset, size] = piece.extent;
    if (!pin->covers(offset, size) || (request.file != 0 && !fits(piece.place, size, file.size()))) {
      outcome = refused(Refusal::out_of_bounds);
      break;
    }
    if (total += size; total > largest_remote_copy) {
      outcome = violated("asked for a copy above the limit of 128 MiB");
      break;
    }
    std::byte* mine = pin->data + offset;
    if (request.file == 0) {
      local_.push_back({mine, size});
      remote_.push_back(remote_piece(piece.place, size));
    } else {
      std::byte* theirs = file.data() + piece.place;
      copier.copy(is_write ? mine : theirs, is_write ? theirs : mine, size);
    }
  }
  copier.finish();
  if (is_streaming) finish_streaming();
  if (request.file != 0) return outcome;
  const Outcome pulled = pull();
  return outcome.status == ChunkStatus::done ? pulled : outcome;
}

}  // namespace weft::detail::shm
