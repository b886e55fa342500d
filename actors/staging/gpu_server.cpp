// A staged write is fetched from the peer's window and then scattered. A staged read is gathered, then written there.
#include "actors/staging/gpu_server.hpp"

#include "actors/staging/delegator.hpp"
#include "actors/staging/stager.hpp"
#include "engine/observe/log.hpp"
#include "engine/support/assert.hpp"

namespace weft::detail {

/// Lets whoever withdraws a key find out when the GPU is done with it.
class GpuServer::KeyUses final : public DirectPeer {
 public:
  explicit KeyUses(const CompletionBoard& board) noexcept : board_(board) {}
  [[nodiscard]] bool is_using(std::uint64_t entry) const noexcept override { return table_.is_using(entry, board_); }

 private:
  const CompletionBoard& board_;
  UseTable table_{};

 public:
  Uses uses{table_};
};

/// One request, from its frame to its answer. It deletes itself.
class GpuServer::Task : public Pooled {
 public:
  Task(GpuServer& server, std::uint64_t id, const Handle& key) noexcept
      : server_(server), peer_(server.peer_), key_(key), id_(id) {}
  virtual ~Task() = default;

  void answer(Refusal refusal, std::uint64_t value = 0) {
    peer_.outbox().send(Answer{.refusal = refusal, .id = id_, .value = value});
    delete this;
  }

 protected:
  /// Calls `start` with the memory behind the key, while that cannot be withdrawn. It starts the job, or refuses.
  template <class Start>
  Refusal use_key(Access access, Start start) {
    Uses& uses = server_.key_uses().uses;  // This may take a lock that a withdrawal holds, so it precedes the pin.
    const KeyTable::Pin pin{peer_.domain.keys, key_, access, KeyTable::Reach::gpu_too};
    if (!pin) return pin.refusal();
    if (!Gpus::get()->is_intact(*pin->gpu)) return Refusal::freed;
    use_ = uses.begin(key_.id());
    const Refusal refusal = start(*pin.operator->());
    if (refusal == Refusal::none) {
      uses.started(use_, job_.ticket);
    } else {
      uses.end(use_);
    }
    return refusal;
  }
  Refusal refusal_for(const Error& failure) {
    log(peer_.config, LogLevel::warning, "cannot serve ", peer_.name, " from GPU memory: ", failure.message());
    return Refusal::failed;
  }
  virtual void on_job_done() = 0;

  GpuServer& server_;
  PeerServices& peer_;
  GpuJob job_{Callback::to<&Task::on_gpu>(this)};

 private:
  void on_gpu() {
    server_.key_uses().uses.end(use_);
    on_job_done();
  }

  PeerServices::Hold hold_{peer_};
  Handle key_;
  std::uint64_t id_;
  std::uint32_t use_ = 0;
};

class GpuServer::ChunkTask final : public Task, public Link<ChunkTask>, Transfer::Owner {
 public:
  ChunkTask(GpuServer& server, const Staged& frame, Block extents, std::uint64_t bytes) noexcept
      : Task(server, frame.id, frame.key), frame_(frame), extents_(std::move(extents)), bytes_(bytes) {
    server.chunks_.push_back(*this);
    ++server.chunk_count_;
  }
  ~ChunkTask() override { --server_.chunk_count_; }

  void start(std::uint8_t device, Bytes carried) {
    Result<PinnedBlock> stage = try_pin(device, bytes_);
    if (!stage) return answer(refusal_for(stage.failure()));
    stage_ = std::move(*stage);
    put_bytes(stage_.data(), carried);
    if (is_write() && carried.empty()) return cross();
    copy();
  }

  void end() {
    if (transfer_.is_settled()) return;
    transfer_.abort();
    if (transfer_.is_settled()) delete this;
  }

 private:
  enum class State : std::uint8_t {
    starting,
    copying,   ///< The GPU copies between the stage and the memory behind the key.
    crossing,  ///< A transfer moves the stage from or to the peer's window.
  };

  [[nodiscard]] bool is_write() const noexcept { return frame_.direction == Direction::write; }

  void copy() {
    state_ = State::copying;
    const Refusal refusal = use_key(access_for(frame_.direction), [&](const Exposure& memory) {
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
      return Refusal::none;
    });
    if (refusal != Refusal::none) answer(refusal);
  }

  void on_job_done() override {
    WEFT_ASSERT(state_ == State::copying);
    if (job_.failure) return answer(refusal_for(job_.failure));
    if (is_write() || peer_.has_ended()) return answer(Refusal::none);
    cross();
  }

  void cross() {
    state_ = State::crossing;
    segment_ = {stage_.data(), 0, bytes_};
    transfer_.start(server_.router_, *this,
                    {is_write() ? Direction::read : Direction::write, frame_.window, {&segment_, 1}, bytes_},
                    Protocol::staging);
  }

  void on_transfer(Transfer& /*transfer*/) override {
    WEFT_ASSERT(state_ == State::crossing);
    if (!transfer_.is_settled()) return;
    if (transfer_.outcome() == Transfer::Outcome::failed) return answer(refusal_for(transfer_.failure()));
    if (transfer_.outcome() != Transfer::Outcome::success) return answer(Refusal::gone);  // The peer has given it up.
    ++transfer_.metrics_row().operations;
    if (is_write()) return copy();
    answer(Refusal::none);
  }

  State state_ = State::starting;
  Staged frame_;
  Block extents_;
  std::uint64_t bytes_;
  PinnedBlock stage_;
  Segment segment_{};
  Transfer transfer_;
};

class GpuServer::AtomicTask final : public Task, public Link<AtomicTask> {
 public:
  AtomicTask(GpuServer& server, const Atomic& frame) noexcept : Task(server, frame.id, frame.key), frame_(frame) {}

  void start() {
    const Refusal refusal = use_key(frame_.access(), [&](const Exposure& memory) {
      peer_.gpu().apply(job_, memory.gpu->device, memory.data + frame_.offset, frame_.request());
      return Refusal::none;
    });
    if (refusal != Refusal::none) return answer(refusal);
    ++server_.running_atomics_;
  }

 private:
  void on_job_done() override {
    --server_.running_atomics_;
    GpuServer& server = server_;
    answer(job_.failure ? refusal_for(job_.failure) : Refusal::none, frame_.is_signal != 0 ? 0 : job_.result);
    server.start_atomics();
  }

  Atomic frame_;
};

/// Lends the cuda_ipc lane a chunk that runs the other way round. It deletes itself.
class GpuServer::DelegatedTask final : public DelegatedChunk, public Pooled {
 public:
  DelegatedTask(GpuServer& server, const Delegated& frame) noexcept
      : server_(server), peer_(server.peer_), frame_(frame) {
    direction = frame.direction == Direction::write ? Direction::read : Direction::write;
    key = frame.window;
    ++server_.delegated_count_;
  }
  ~DelegatedTask() {
    end_use();
    --server_.delegated_count_;
  }

  /// Checks the extents against the key. `range` stays empty if one of them has no bytes.
  Refusal resolve(Bytes extents) {
    const KeyTable::Pin pin{peer_.domain.keys, frame_.key, access_for(frame_.direction), KeyTable::Reach::gpu_too};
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
    end_use();
    use_ = server_.key_uses().uses.begin(frame_.key.id());
    const KeyTable::Pin pin{peer_.domain.keys, frame_.key, access_for(frame_.direction), KeyTable::Reach::gpu_too};
    own_refusal_ = pin && pin->gpu != nullptr && !Gpus::get()->is_intact(*pin->gpu) ? Refusal::freed : pin.refusal();
    if (own_refusal_ != Refusal::none) end_use();
    return own_refusal_;
  }
  void on_started(Ticket ticket) noexcept override { server_.key_uses_->uses.started(*use_, ticket); }
  void end_use() {
    if (use_) server_.key_uses_->uses.end(*std::exchange(use_, {}));
  }

  void on_end(ChunkStatus status) override {
    if (failure) log(peer_.config, LogLevel::warning, "cannot copy for ", peer_.name, ": ", failure.message());
    // A fault of the window only declines the chunk. The peer will meet it again on the route that it takes instead.
    const Refusal answer = status == ChunkStatus::failed ? Refusal::failed : own_refusal_;
    peer_.outbox().send(
        Answer{.refusal = answer, .id = frame_.id, .value = status == ChunkStatus::done ? 0 : Delegated::declined});
    delete this;
  }

  GpuServer& server_;
  PeerServices& peer_;
  PeerServices::Hold hold_{peer_};
  Delegated frame_;
  PoolVector<Segment> segments_;
  std::optional<std::uint32_t> use_;
  Refusal own_refusal_ = Refusal::none;
};

GpuServer::GpuServer(TransferRouter& router, GpuLane* gpu_lane) noexcept
    : peer_(router.peer()), router_(router), gpu_lane_(gpu_lane) {}

GpuServer::~GpuServer() {
  if (key_uses_) peer_.domain.keys.retire(*key_uses_);
}

GpuServer::KeyUses& GpuServer::key_uses() {
  if (!key_uses_) {
    key_uses_ = std::make_shared<KeyUses>(peer_.gpu_board());
    peer_.domain.keys.add(key_uses_);
  }
  return *key_uses_;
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

  Refusal refusal = Refusal::none;
  std::uint8_t device = 0;
  if (const KeyTable::Pin pin{peer_.domain.keys, frame.key, access_for(frame.direction), KeyTable::Reach::gpu_too};
      pin && pin->gpu != nullptr) {
    device = pin->gpu->device;
  } else {
    refusal = pin ? Refusal::denied : pin.refusal();
  }
  auto* task = new ChunkTask{*this, frame, std::move(extents), bytes};
  if (refusal == Refusal::none) {
    task->start(device, carried);
  } else {
    task->answer(refusal);
  }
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
    peer_.outbox().send(Answer{.refusal = refusal, .id = frame.id});
    return nullptr;
  }
  if (task->range.bytes == 0) return malformed;
  gpu_lane_->serve(*task.release());
  return nullptr;
}

ProtocolViolation GpuServer::on(const Atomic& frame) {
  if (waiting_count_ == max_unanswered) return "has more atomics waiting for the GPU than the limit";
  waiting_atomics_.push_back(*new AtomicTask{*this, frame});
  ++waiting_count_;
  start_atomics();
  return nullptr;
}

void GpuServer::start_atomics() {
  while (running_atomics_ < UseTable::most_jobs - Staging::depth && !waiting_atomics_.empty()) {
    --waiting_count_;
    pop_front(waiting_atomics_)->start();
  }
}

void GpuServer::end() {
  waiting_atomics_.clear_and_dispose(std::default_delete<AtomicTask>{});
  for (auto at = chunks_.begin(); at != chunks_.end();) (at++)->end();
}

}  // namespace weft::detail
