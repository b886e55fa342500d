// A staged write is fetched from the peer's window and then scattered. A staged read is gathered, then written there.
#include "actors/staging/gpu_server.hpp"

#include "actors/staging/software_lane.hpp"
#include "engine/observe/log.hpp"

namespace weft::detail {

/// Lets whoever withdraws a key find out when the GPU is done with it.
struct GpuServer::KeyUses final : DirectPeer {
  explicit KeyUses(const CompletionBoard& its_board) noexcept : board(its_board) {}
  [[nodiscard]] bool is_using(std::uint64_t entry) const noexcept override { return table.is_using(entry, board); }

  const CompletionBoard& board;
  UseTable table{};
  Uses uses{table};
};

/// One request, from its frame to its answer. It is part of `count` until it deletes itself.
class GpuServer::Task : public Pooled {
 public:
  Task(GpuServer& server, std::size_t& count, std::uint64_t id, const Handle& key, Access access) noexcept
      : server_(server), peer_(server.peer_), count_(++count), id_(id), key_(key), access_(access) {}
  virtual ~Task() {
    end_use();
    --count_;
  }

  void answer(Refusal refusal, std::uint64_t value = 0) {
    peer_.outbox().send(Answer{.refusal = refusal, .id = id_, .value = value});
    delete this;
  }

 protected:
  [[nodiscard]] KeyTable::Pin pin_key() const noexcept {
    return {peer_.domain.keys, key_, access_, KeyTable::Reach::gpu_too};
  }
  /// Marks the key as in use, and calls `start` with its memory while that cannot be withdrawn. It may refuse.
  template <class Start>
  Refusal use_key(Start start) {
    end_use();
    Uses& uses = server_.uses();  // This may take a lock that a withdrawal holds, so it precedes the pin.
    const KeyTable::Pin pin = pin_key();
    if (!pin) return pin.refusal();
    if (pin->gpu != nullptr && !Gpus::get()->is_intact(*pin->gpu)) return Refusal::freed;
    use_ = uses.begin(key_.id());
    return start(*pin);
  }
  void use_until(Ticket ticket) noexcept { server_.uses().started(*use_, ticket); }
  void end_use() {
    if (use_) server_.uses().end(*std::exchange(use_, {}));
  }
  Refusal refusal_for(const Error& failure) {
    log(peer_.config, LogLevel::warning, "cannot serve ", peer_.name, " from GPU memory: ", failure.message());
    return Refusal::failed;
  }

  GpuServer& server_;
  PeerServices& peer_;

 private:
  PeerServices::Hold hold_{peer_};
  std::size_t& count_;
  std::uint64_t id_;
  Handle key_;
  Access access_;
  std::optional<std::uint32_t> use_;
};

class GpuServer::ChunkTask final : public Task, public Link<ChunkTask>, Transfer::Owner {
 public:
  ChunkTask(GpuServer& server, const Staged& frame, Block extents, std::uint64_t bytes) noexcept
      : Task(server, server.chunk_count_, frame.id, frame.key, access_for(frame.direction)),
        frame_(frame),
        extents_(std::move(extents)),
        segment_{nullptr, 0, bytes} {
    server.chunks_.push_back(*this);
  }

  void start(Bytes carried) {
    std::uint8_t device = 0;
    if (const Refusal refusal = find_gpu(device); refusal != Refusal::none) return answer(refusal);
    Result<PinnedBlock> stage = try_pin(device, segment_.size);
    if (!stage) return answer(refusal_for(stage.failure()));
    stage_ = std::move(*stage);
    segment_.local = stage_.data();
    put_bytes(stage_.data(), carried);
    is_write() && carried.empty() ? cross() : copy();
  }

  void end() {
    if (transfer_.is_settled()) return;
    transfer_.abort();
    if (transfer_.is_settled()) delete this;
  }

 private:
  [[nodiscard]] bool is_write() const noexcept { return frame_.direction == Direction::write; }

  Refusal find_gpu(std::uint8_t& device) const noexcept {
    const KeyTable::Pin pin = pin_key();
    if (!pin || pin->gpu == nullptr) return pin ? Refusal::denied : pin.refusal();
    device = pin->gpu->device;
    return Refusal::none;
  }

  /// Has the GPU copy between the stage and the memory behind the key.
  void copy() {
    const Refusal refusal = use_key([&](const Exposure& memory) {
      CopyList copies;
      copies.reserve_more(frame_.extents);
      std::byte* at = stage_.data();
      Bytes rest = extents_.bytes();
      for (PackedExtent extent{}; take_front(rest, extent); at += extent.size) {
        if (!memory.covers(extent.offset, extent.size)) return Refusal::out_of_bounds;
        std::byte* place = memory.data + extent.offset;
        copies.add(is_write() ? place : at, is_write() ? at : place, extent.size);
      }
      peer_.gpu().copy(job_, memory.gpu->device, is_write() ? GpuMove::to_gpu : GpuMove::to_host, copies.all(),
                       frame_.spares_kernels != 0 ? CopyWay::sparing_kernels : CopyWay::cheapest);
      use_until(job_.ticket);
      return Refusal::none;
    });
    if (refusal != Refusal::none) answer(refusal);
  }

  void on_gpu() {
    end_use();
    if (job_.failure) return answer(refusal_for(job_.failure));
    if (is_write() || peer_.has_ended()) return answer(Refusal::none);
    cross();
  }

  /// Moves the stage from or to the peer's window.
  void cross() {
    transfer_.start(server_.router_, *this,
                    {is_write() ? Direction::read : Direction::write, frame_.window, {&segment_, 1}, segment_.size},
                    Protocol::staging);
  }

  void on_transfer(Transfer& /*transfer*/) override {
    if (!transfer_.is_settled()) return;
    if (transfer_.outcome() == Transfer::Outcome::failed) return answer(refusal_for(transfer_.failure()));
    if (transfer_.outcome() != Transfer::Outcome::success) return answer(Refusal::gone);  // The peer has given it up.
    ++transfer_.metrics_row().operations;
    if (is_write()) return copy();
    answer(Refusal::none);
  }

  Staged frame_;
  Block extents_;
  PinnedBlock stage_;
  Segment segment_;
  Transfer transfer_;
  GpuJob job_{Callback::to<&ChunkTask::on_gpu>(this)};
};

class GpuServer::AtomicTask final : public Task, public Link<AtomicTask> {
 public:
  AtomicTask(GpuServer& server, const Atomic& frame) noexcept
      : Task(server, server.atomic_count_, frame.id, frame.key, frame.access()), frame_(frame) {}

  void start() {
    const Refusal refusal = use_key([&](const Exposure& memory) {
      peer_.gpu().apply(job_, memory.gpu->device, memory.data + frame_.offset, frame_.request());
      use_until(job_.ticket);
      return Refusal::none;
    });
    if (refusal != Refusal::none) return answer(refusal);
    ++server_.running_atomics_;
  }

 private:
  void on_gpu() {
    --server_.running_atomics_;
    GpuServer& server = server_;
    end_use();
    answer(job_.failure ? refusal_for(job_.failure) : Refusal::none, frame_.is_signal != 0 ? 0 : job_.result);
    server.start_atomics();
  }

  Atomic frame_;
  GpuJob job_{Callback::to<&AtomicTask::on_gpu>(this)};
};

/// Lends the cuda_ipc lane a chunk that runs the other way round.
class GpuServer::DelegatedTask final : public Task, public DelegatedChunk {
 public:
  DelegatedTask(GpuServer& server, const Delegated& frame) noexcept
      : Task(server, server.delegated_count_, frame.id, frame.key, access_for(frame.direction)) {
    direction = frame.direction == Direction::write ? Direction::read : Direction::write;
    key = frame.window;
  }

  /// Checks the extents against the key. `range` stays empty if one of them has no bytes.
  Refusal resolve(Bytes extents) {
    const KeyTable::Pin pin = pin_key();
    if (!pin) return pin.refusal();
    if (pin->gpu != nullptr) location = {MemoryKind::cuda, pin->gpu->device};
    segments_.reserve(extents.size() / sizeof(DelegatedExtent));
    std::uint64_t bytes = 0;
    for (DelegatedExtent extent{}; take_shared(extents, extent); bytes += extent.size) {
      if (extent.size == 0) return Refusal::none;
      if (!pin->covers(extent.key_offset, extent.size)) return Refusal::out_of_bounds;
      segments_.push_back({pin->data + extent.key_offset, extent.window_offset, extent.size});
    }
    if (bytes <= Delegation::max_chunk) range = {segments_.data(), 0, bytes, segments_.size()};
    return Refusal::none;
  }

 private:
  Refusal begin_use() override {
    return own_refusal_ = use_key([](const Exposure& /*memory*/) { return Refusal::none; });
  }
  void on_started(Ticket ticket) noexcept override { use_until(ticket); }

  void on_end(ChunkStatus status) override {
    if (failure) log(peer_.config, LogLevel::warning, "cannot copy for ", peer_.name, ": ", failure.message());
    // A fault of the window only declines the chunk. The peer will meet it again on the route that it takes instead.
    answer(status == ChunkStatus::failed ? Refusal::failed : own_refusal_,
           status == ChunkStatus::done ? 0 : Delegated::declined);
  }

  PoolVector<Segment> segments_;
  Refusal own_refusal_ = Refusal::none;
};

GpuServer::GpuServer(TransferRouter& router, GpuLane* gpu_lane) noexcept
    : peer_(router.peer()), router_(router), gpu_lane_(gpu_lane) {}

GpuServer::~GpuServer() {
  if (key_uses_) peer_.domain.keys.retire(*key_uses_);
}

Uses& GpuServer::uses() {
  if (!key_uses_) {
    key_uses_ = std::make_shared<KeyUses>(peer_.gpu_board());
    peer_.domain.keys.add(key_uses_);
  }
  return key_uses_->uses;
}

ProtocolViolation GpuServer::on(const Staged& frame, Bytes rest) {
  constexpr ProtocolViolation malformed = "sent a staged chunk whose direction or sizes make no sense";
  const std::size_t extents_size = std::size_t{frame.extents} * sizeof(PackedExtent);
  if (frame.direction > Direction::read || extents_size > rest.size()) return malformed;
  if (chunk_count_ == Staging::depth) return "has more staged chunks in flight than the limit";
  // The extents are copied first, so that the peer cannot change them between the check and the use.
  Block extents{rest.first(extents_size)};
  const Bytes carried = rest.subspan(extents_size);
  std::uint64_t bytes = 0;
  Bytes unread = extents.bytes();
  for (PackedExtent extent{}; take_front(unread, extent); bytes += extent.size) {
    if (extent.size == 0) return malformed;
  }
  const bool has_window = bool{frame.window};
  if (bytes == 0 || bytes > Staging::max_chunk || carried.size() != (has_window ? 0 : bytes) ||
      (!has_window && frame.direction == Direction::read)) {
    return malformed;
  }
  (new ChunkTask{*this, frame, std::move(extents), bytes})->start(carried);
  return nullptr;
}

ProtocolViolation GpuServer::on(const Delegated& frame, Bytes extents) {
  constexpr ProtocolViolation malformed = "delegated a chunk whose direction or sizes make no sense";
  if (frame.direction > Direction::read || extents.size() % sizeof(DelegatedExtent) != 0) return malformed;
  if (gpu_lane_ == nullptr) return "delegated a chunk on a connection that has no cuda_ipc lane";
  // The peer does not count the requests that it has given up, so it may exceed the limit without being at fault.
  if (delegated_count_ >= Delegation::most_requests + Delegation::most_requests / 2) {
    peer_.outbox().send(Answer{.id = frame.id, .value = Delegated::declined});
    return nullptr;
  }
  auto task = std::make_unique<DelegatedTask>(*this, frame);
  if (const Refusal refusal = task->resolve(extents); refusal != Refusal::none) {
    task.release()->answer(refusal);
    return nullptr;
  }
  if (task->range.bytes == 0) return malformed;
  gpu_lane_->serve(*task.release());
  return nullptr;
}

ProtocolViolation GpuServer::on(const Atomic& frame) {
  if (atomic_count_ - running_atomics_ == max_unanswered) return "has more atomics waiting for the GPU than the limit";
  waiting_atomics_.push_back(*new AtomicTask{*this, frame});
  start_atomics();
  return nullptr;
}

void GpuServer::start_atomics() {
  while (running_atomics_ < UseTable::most_jobs - Staging::depth && !waiting_atomics_.empty())
    pop_front(waiting_atomics_)->start();
}

void GpuServer::end() {
  waiting_atomics_.clear_and_dispose(std::default_delete<AtomicTask>{});
  for (auto at = chunks_.begin(); at != chunks_.end();) (at++)->end();
}

}  // namespace weft::detail
