// A staged chunk's way. A write: gathered -> crossed. A read: crossed -> scattered.
#include "actors/staging/stager.hpp"

#include "actors/worker/peer.hpp"
#include "actors/worker/worker_core.hpp"

namespace weft::detail {
namespace {

enum Method : std::uint8_t { with_host_memory, with_gpu_memory };

/// Two trips over PCIe and their launches, around what the lane below takes.
constexpr Cost staged_cost{25'000, 0.2, 20};

Capabilities describe(std::size_t max_frame) {
  Capabilities lane;
  lane.name = "staging";
  lane.max_segments = std::min(Staging::max_segments, (max_frame - sizeof(Staged)) / sizeof(PackedExtent));
  lane.max_chunk = Staging::max_chunk;
  lane.path_depth = Staging::depth;
  lane.path_window = 4 * Staging::max_chunk;  // One for each step of the way, and one to spare.
  lane.paths = {{.name = "pinned buffers", .rail = {}, .min_chunk = mib, .is_up = true}};
  constexpr KindSet any{MemoryKind::heap, MemoryKind::shared, MemoryKind::cuda};
  for (const Direction direction : {Direction::write, Direction::read}) {
    lane.routes.push_back({"staged", direction, with_host_memory, gpu_memory, host_memory, staged_cost});
    lane.routes.push_back({"staged", direction, with_gpu_memory, any, gpu_memory, staged_cost});
  }
  for (Route& route : lane.routes) route.is_last_resort = true;
  return lane;
}

class Stager final : public Lane {
 public:
  explicit Stager(Peer& peer) : peer_(peer) { capabilities_ = describe(peer.message_lane().capabilities().max_frame); }

  void start(LaneSink& sink) override { sink_ = &sink; }

  void post(Chunk& chunk) override {
    auto* staged = new StagedChunk{*this, chunk};
    chunks_.push_back(*staged);
    staged->start();
  }

  bool abandon(Chunk& chunk) override {
    chunk.is_abandoned = true;
    return std::ranges::find(chunks_, &chunk, &StagedChunk::chunk)->abandon();
  }

  void close() override {
    is_closing_ = true;
    for (StagedChunk& staged : chunks_) staged.abandon();
    peer_.loop.defer(review_);
  }

 private:
  class StagedChunk final : public Link<StagedChunk>, public Pooled, Transfer::Owner, PendingRequest {
   public:
    StagedChunk(Stager& stager, Chunk& lent) noexcept : chunk(&lent), stager_(stager), peer_(stager.peer_) {}

    void start() {
      const SegmentRange& range = chunk->range;
      if (chunk->location.is_gpu()) {
        Result<PinnedBlock> pinned = try_pin(chunk->location.device, range.bytes);
        if (!pinned) return fail(pinned.failure());
        pinned_ = std::move(*pinned);
        stage_ = pinned_.data();
      } else if (range.count == 1) {
        stage_ = range.first->local + range.skip;
      } else {
        packed_ = Block{range.bytes};
        stage_ = packed_.data();
      }
      if (!is_write() || copy_locally()) cross();
    }

    /// Says whether the caller's bytes are free.
    bool abandon() {
      is_abandoned_ = true;
      peer_.domain.keys.withdraw(std::exchange(window_, {}));
      const bool is_crossing = !transfer_.is_settled() || id_ != 0;
      transfer_.abort();
      // A write may still land, and a flush has to wait for that. So the answer is awaited while it can come.
      if (id_ != 0 && peer_.has_ended()) peer_.requests.remove(std::exchange(id_, 0));
      if (is_crossing && transfer_.is_settled() && id_ == 0) finish(ChunkStatus::dropped);
      return !job_.is_running();
    }

    Chunk* chunk;
    std::optional<ChunkStatus> outcome;

   private:
    [[nodiscard]] bool is_write() const noexcept { return chunk->direction == Direction::write; }

    /// Between the caller's segments and the stage. False if the GPU does it, and `on_gpu` follows.
    bool copy_locally() {
      if (pinned_.data() == nullptr && packed_.data() == nullptr) return true;
      CopyList copies;
      copies.reserve_more(chunk->range.count);
      std::byte* at = stage_;
      chunk->range.for_each([&](const Segment& segment) {
        copies.add(is_write() ? at : segment.local, is_write() ? segment.local : at, segment.size);
        at += segment.size;
      });
      if (pinned_.data() == nullptr) {
        for (const GpuCopy& copy : copies.all()) std::memcpy(copy.to, copy.from, copy.size);
        return true;
      }
      peer_.worker.gpu().copy(job_, chunk->location.device, is_write() ? GpuMove::to_host : GpuMove::to_gpu,
                              copies.all(),
                              chunk->spans_regions && chunk->range.count > 1 ? CopyWay::by_kernel : CopyWay::cheapest);
      return false;
    }

    void on_gpu() {
      if (job_.failure) return fail(job_.failure);
      if (is_abandoned_) return finish(is_write() ? ChunkStatus::dropped : ChunkStatus::done);
      if (is_write()) return cross();
      finish(ChunkStatus::done);
    }

    void cross() {
      if (chunk->method == with_gpu_memory) return ask_peer();
      std::byte* at = stage_;
      chunk->range.for_each([&](const Segment& segment) {
        const Segment staged{at, segment.offset, segment.size};
        if (segments_.empty() || !segments_.back().try_append(staged)) segments_.push_back(staged);
        at += segment.size;
      });
      transfer_.start(peer_, *this, {chunk->direction, chunk->key, segments_, chunk->range.bytes}, Protocol::staging);
    }

    void ask_peer() {
      const SegmentRange& range = chunk->range;
      const std::size_t request = sizeof(Staged) + range.count * sizeof(PackedExtent);
      const bool is_carried = is_write() && range.bytes <= Staging::most_carried &&
                              request + range.bytes <= peer_.message_lane().capabilities().max_frame;
      if (!is_carried) {
        window_ = peer_.domain.keys.expose({stage_, range.bytes, is_write() ? Access::read : Access::write});
        if (!window_) return fail(keys_used_up());
        peer_.outbox.announce(window_);
      }
      id_ = peer_.requests.add(*this);
      Block frame{request + (is_carried ? range.bytes : 0)};
      std::byte* at = put_bytes(
          frame.data(), bytes_of(Staged{.direction = chunk->direction,
                                        .spares_kernels = chunk->spares_kernels ? std::uint8_t{1} : std::uint8_t{0},
                                        .extents = static_cast<std::uint32_t>(range.count),
                                        .id = id_,
                                        .key = chunk->key,
                                        .window = window_}));
      range.for_each([&](const Segment& segment) {
        at = put_bytes(at, bytes_of(PackedExtent{segment.offset, static_cast<std::uint32_t>(segment.size)}));
      });
      if (is_carried) put_bytes(at, {stage_, range.bytes});
      peer_.outbox.send_block(frame);
    }

    void on_answer(const Answer& answer) override {
      peer_.requests.remove(std::exchange(id_, 0));
      peer_.domain.keys.withdraw(std::exchange(window_, {}));
      on_crossed(answer.refusal);
    }

    void on_transfer(Transfer& /*transfer*/) override {
      if (!transfer_.is_settled()) return;
      if (transfer_.outcome() == Transfer::Outcome::failed && transfer_.refusal() == Refusal::none)
        return fail(transfer_.failure());
      if (transfer_.outcome() == Transfer::Outcome::success) ++transfer_.metrics_row().operations;
      on_crossed(transfer_.refusal());
    }

    void on_crossed(Refusal refusal) {
      chunk->refusal = refusal;
      if (is_abandoned_) return finish(ChunkStatus::dropped);
      if (refusal != Refusal::none) return finish(ChunkStatus::refused);
      if (is_write() || copy_locally()) finish(ChunkStatus::done);
    }

    void fail(const Error& cause) {
      chunk->failure = cause;
      finish(ChunkStatus::failed);
    }
    void finish(ChunkStatus status) {
      outcome = status;
      peer_.loop.defer(stager_.review_);
    }

    Stager& stager_;
    Peer& peer_;
    std::byte* stage_ = nullptr;
    PinnedBlock pinned_;
    Block packed_;
    GpuJob job_{Callback::to<&StagedChunk::on_gpu>(this)};
    PoolVector<Segment> segments_;
    Transfer transfer_;
    Handle window_;
    std::uint64_t id_ = 0;
    bool is_abandoned_ = false;
  };

  void review() {
    const auto is_over = [](const StagedChunk& staged) { return staged.outcome.has_value(); };
    for (auto at = chunks_.begin(); (at = std::ranges::find_if(chunks_, is_over)) != chunks_.end();) {
      Chunk& chunk = *at->chunk;
      const ChunkStatus status = at->outcome.value_or(ChunkStatus::dropped);
      delete &*at;
      sink_->on_chunk(chunk, status);
    }
    if (is_closing_ && chunks_.empty()) sink_->on_closed();
  }

  Peer& peer_;
  LaneSink* sink_ = nullptr;
  List<StagedChunk> chunks_;
  bool is_closing_ = false;
  Deferred review_{Callback::to<&Stager::review>(this)};
};

}  // namespace

std::unique_ptr<Lane> make_stager(Peer& peer) { return std::make_unique<Stager>(peer); }

}  // namespace weft::detail
