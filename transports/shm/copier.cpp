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

/// Copies under a permit, and notes if that ends.
struct PermittedCopy {
  void operator()(std::byte* to, const std::byte* from, std::size_t size, CopyStyle style) const noexcept {
    *is_whole = *is_whole && permit->copy(to, from, size, style.is_streaming);
  }
  const Permit* permit;
  bool* is_whole;
};

template <class CopyPiece>
void copy_mapped(const Chunk& chunk, std::byte* mapped, CopyPiece copy_piece) {
  using Pieces = BasicListCopier<CopyPiece>;
  const bool is_write = chunk.direction == Direction::write;
  Pieces copier{{.is_streaming = chunk.is_streaming}, chunk.is_streaming, Pieces::Cold::both, copy_piece};
  chunk.range.for_each([&](const Segment& segment) {
    std::byte* remote = mapped + segment.offset;
    copier.copy(is_write ? remote : segment.local, is_write ? segment.local : remote, segment.size);
  });
  copier.finish();
  if (chunk.is_streaming) finish_streaming();
  finish_writing();
}

Copier::Outcome unusable(const char* why) { return {.status = ChunkStatus::unusable, .fallback = why}; }

}  // namespace

std::optional<Copier::Outcome> Copier::copy(const Chunk& chunk) {
  const bool is_write = chunk.direction == Direction::write;
  if (link_.their_keys().reaching(chunk.key.id()) == nullptr)
    return unusable("this process has no addresses left (ulimit -v) for the peer's key table");
  const KeyView& view = memory_.find(chunk.key);
  Refusal refusal = Refusal::none;
  chunk.range.for_each([&](const Segment& segment) {
    if (refusal == Refusal::none) refusal = view.check(access_for(chunk.direction), segment.offset, segment.size);
  });
  if (refusal != Refusal::none) return refused(refusal);

  const bool must_be_stoppable = is_write && view.is_guarded != 0;
  if (must_be_stoppable && !can_restart())
    return unusable("this process has no restartable sequences (rseq), so the peer writes what it may take back");
  if (chunk.method == by_mapping && view.mapped == nullptr) {
    if (view.file() == 0 || memory_.state_of(view.file()) == PeerMemory::FileState::unmappable)
      return unusable(nullptr);
    if (control_.ask_for(view, chunk.key)) return std::nullopt;
    return unusable("this process cannot open the peer's /proc/PID/fd, so it maps only regions that are wholly open");
  }

  const Permit permit = memory_.permit(chunk.key);
  if (must_be_stoppable) {
    const PeerMemory::Announcement announcement{memory_, view};
    bool is_whole = true;
    copy_mapped(chunk, view.mapped, PermittedCopy{&permit, &is_whole});
    return is_whole ? Outcome{} : refused(Refusal::gone);
  }
  if (!permit.holds()) return refused(Refusal::gone);
  Outcome outcome;
  if (chunk.method == by_mapping) {
    copy_mapped(chunk, view.mapped, PlainCopy{});
  } else {
    chunk.range.for_each([&](const Segment& segment) {
      local_.push_back({segment.local, segment.size});
      remote_.push_back(remote_piece(view.address + segment.offset, segment.size));
    });
    outcome = pull(nullptr);
  }
  finish_reading();
  if (is_write || permit.holds()) return outcome;
  chunk.range.for_each([](const Segment& segment) { wipe_late_read(segment.local, segment.size); });
  return refused(Refusal::gone);
}

Copier::Outcome Copier::pull(const Permit* permit) {
  const int error = memory_.pull(local_, remote_, permit);
  local_.clear();
  remote_.clear();
  if (error == 0) return {};
  if (error == ECANCELED) return {ChunkStatus::dropped};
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

Copier::Outcome Copier::copy_for_peer(Bytes frame, bool may_pull) {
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
  // after which the requester cannot make the copy itself.
  if (request.file != 0 && memory_.state_of(request.file) < PeerMemory::FileState::mapped) control_.receive();

  std::atomic<std::uint64_t>& word = link_.theirs().remote_copies[request.index].state;
  const auto in_phase = [&](CopyState::Phase phase) {
    return CopyState{.phase = phase, .ticket = request.ticket}.pack();
  };
  // Sequentially consistent: either this claim or the requester's `PeerCopyRequests::take_back` succeeds, never both.
  if (std::uint64_t seen = in_phase(CopyState::posted);
      !word.compare_exchange_strong(seen, in_phase(CopyState::copying)))
    return {};
  // The permit leaves the ticket out, since only this thread ever sets that phase.
  const Outcome outcome = serve(request, frame, {&word, CopyState::copying, link_.theirs().is_closed}, may_pull);
  hint_release(&word);
  // This publishes the copy to the acquire load in `PeerCopyRequests::poll`. In any other phase, the requester has
  // stopped waiting, and may have given the word to another copy.
  const std::uint64_t over = CopyState{CopyState::over, outcome.status, outcome.refusal, request.ticket}.pack();
  for (const CopyState::Phase phase : {CopyState::copying, CopyState::withdrawn, CopyState::overdue}) {
    if (std::uint64_t seen = in_phase(phase); word.compare_exchange_strong(seen, over)) break;
  }
  control_.wake_peer(Side::wake_for_progress);
  return outcome;
}

Copier::Outcome Copier::serve(const CopyRequest& request, Bytes pieces, const Permit& permit, bool may_pull) {
  const bool is_write = request.direction == Direction::write;
  const KeyTable::Pin pin{keys_, request.key, access_for(request.direction)};
  if (!pin) return refused(pin.refusal());
  const std::span<std::byte> file = memory_.bytes_of_file(request.file);
  if (!can_restart() || (request.file != 0 ? file.empty() : !may_pull)) return {ChunkStatus::unusable};

  Outcome outcome;
  std::uint64_t total = 0;
  const bool is_streaming = request.is_streaming != 0;
  bool is_whole = true;
  using Pieces = BasicListCopier<PermittedCopy>;
  Pieces copier{{.is_streaming = is_streaming}, is_streaming, Pieces::Cold::both, {&permit, &is_whole}};
  Bytes rest = pieces;
  for (CopyRequest::Piece piece{}; take_shared(rest, piece);) {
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
  has_served_bulk_ = total > small_operation;
  if (is_streaming) finish_streaming();
  if (!is_whole) return {ChunkStatus::dropped};
  if (request.file != 0) return outcome;
  const Outcome pulled = pull(&permit);
  if (pulled.status == ChunkStatus::dropped || !is_overdue(request))
    return outcome.status == ChunkStatus::done ? pulled : outcome;
  for (CopyRequest::Piece piece{}; take_shared(pieces, piece);) {
    const auto [offset, size] = piece.extent;
    if (!pin->covers(offset, size) || size > total) break;
    total -= size;
    wipe_late_read(pin->data + offset, size);
  }
  return {ChunkStatus::dropped};
}

bool Copier::is_overdue(const CopyRequest& request) const noexcept {
  finish_reading();
  return CopyState::unpack(link_.theirs().remote_copies[request.index].state).phase == CopyState::overdue;
}

}  // namespace weft::detail::shm
