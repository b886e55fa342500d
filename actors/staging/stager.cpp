// The states of a staged chunk. A write: gathering -> crossing | with_peer. A read: crossing | with_peer -> scattering.
#include "actors/staging/stager.hpp"

#include "actors/staging/software_lane.hpp"
#include "actors/transfer/transfer_router.hpp"

namespace weft::detail {
namespace {

enum Method : std::uint8_t { with_host_memory, with_gpu_memory };

/// The cost of two trips over PCIe with their launches, and of the lane that moves the host memory between them.
constexpr Cost staged_cost{25'000, 0.2, 20};

Capabilities describe_stager(std::size_t max_frame) {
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

class Stager final : public SoftwareLane {
 public:
  explicit Stager(TransferRouter& router) : SoftwareLane(router.peer()), router_(router) {
    capabilities_ = describe_stager(peer_.outbox().capabilities().max_frame);
  }

  void post(Chunk& chunk) override { (new StagedChunk{*this, chunk})->start(); }

 private:
  class StagedChunk final : public Job, Transfer::Owner, PendingRequest {
   public:
    StagedChunk(Stager& stager, Chunk& lent) noexcept : Job(stager, lent), router_(stager.router_) {}

    void start() {
      const SegmentRange& range = chunk.range;
      if (chunk.location.is_gpu()) {
        Result<PinnedBlock> pinned = try_pin(chunk.location.device, range.bytes);
        if (!pinned) return fail(pinned.failure());
        pinned_ = std::move(*pinned);
        stage_ = pinned_.data();
      } else if (range.count == 1) {
        stage_ = range.first->local + range.skip;
      } else {
        packed_ = Block{range.bytes};
        stage_ = packed_.data();
      }
      if (!is_write() || copy_locally(State::gathering)) cross();
    }

    bool abandon() override {
      is_abandoned_ = true;
      peer_.domain.keys.withdraw(std::exchange(window_, {}));
      transfer_.abort();
      // A write may still land, and a flush has to wait for that. So the answer is awaited while it can come.
      if (id_ != 0 && peer_.has_ended()) peer_.requests().remove(std::exchange(id_, 0));
      if (state_ != State::done && !job_.is_running() && transfer_.is_settled() && id_ == 0)
        finish(ChunkStatus::dropped);
      return !job_.is_running();
    }

   private:
    enum class State : std::uint8_t {
      starting,
      gathering,   ///< The GPU copies the segments into the stage.
      crossing,    ///< A transfer moves the stage to or from the peer's host memory.
      with_peer,   ///< The peer's `GpuServer` moves the stage to or from its GPU memory.
      scattering,  ///< The GPU copies the stage into the segments.
      done,
    };

    /// Copies between the segments and the stage. False if the GPU does that in state `next`, and `on_gpu` follows.
    bool copy_locally(State next) {
      if (pinned_.data() == nullptr && packed_.data() == nullptr) return true;
      const CopyList copies = copies_through(stage_);
      if (pinned_.data() == nullptr) {
        for (const GpuCopy& copy : copies.all()) std::memcpy(copy.to, copy.from, copy.size);
        return true;
      }
      state_ = next;
      peer_.gpu().copy(job_, chunk.location.device, is_write() ? GpuMove::to_host : GpuMove::to_gpu, copies.all(),
                       chunk.spans_regions && chunk.range.count > 1 ? CopyWay::by_kernel : CopyWay::cheapest);
      return false;
    }

    void on_gpu() {
      WEFT_ASSERT(state_ == State::gathering || state_ == State::scattering);
      if (job_.failure) return fail(job_.failure);
      if (state_ == State::scattering) return finish(ChunkStatus::done);
      is_abandoned_ ? finish(ChunkStatus::dropped) : cross();
    }

    void cross() {
      if (chunk.method == with_gpu_memory) return ask_peer();
      state_ = State::crossing;
      std::byte* at = stage_;
      chunk.range.for_each([&](const Segment& segment) {
        const Segment staged{at, segment.offset, segment.size};
        if (segments_.empty() || !segments_.back().try_append(staged)) segments_.push_back(staged);
        at += segment.size;
      });
      transfer_.start(router_, *this, {chunk.direction, chunk.key, segments_, chunk.range.bytes}, Protocol::staging);
    }

    void ask_peer() {
      state_ = State::with_peer;
      const SegmentRange& range = chunk.range;
      const std::size_t request = sizeof(Staged) + range.count * sizeof(PackedExtent);
      const bool is_carried = is_write() && range.bytes <= Staging::most_carried &&
                              request + range.bytes <= peer_.outbox().capabilities().max_frame;
      if (!is_carried) {
        window_ = peer_.domain.keys.expose({stage_, range.bytes, is_write() ? Access::read : Access::write});
        if (!window_) return fail(keys_used_up());
        peer_.outbox().announce(window_);
      }
      id_ = peer_.requests().add(*this);
      const Block frame{request + (is_carried ? range.bytes : 0)};
      std::byte* at =
          put_bytes(frame.data(), bytes_of(Staged{.direction = chunk.direction,
                                                  .spares_kernels = static_cast<std::uint8_t>(chunk.spares_kernels),
                                                  .extents = static_cast<std::uint32_t>(range.count),
                                                  .id = id_,
                                                  .key = chunk.key,
                                                  .window = window_}));
      range.for_each([&](const Segment& segment) {
        at = put_bytes(at, bytes_of(PackedExtent{segment.offset, static_cast<std::uint32_t>(segment.size)}));
      });
      if (is_carried) put_bytes(at, {stage_, range.bytes});
      peer_.outbox().send_bytes(frame.bytes());
    }

    void on_answer(const Answer& answer) override {
      WEFT_ASSERT(state_ == State::with_peer);
      peer_.requests().remove(std::exchange(id_, 0));
      peer_.domain.keys.withdraw(std::exchange(window_, {}));
      on_crossed(answer.refusal);
    }

    void on_transfer(Transfer& /*transfer*/) override {
      WEFT_ASSERT(state_ == State::crossing);
      if (!transfer_.is_settled()) return;
      if (transfer_.outcome() == Transfer::Outcome::failed && transfer_.refusal() == Refusal::none)
        return fail(transfer_.failure());
      if (transfer_.outcome() == Transfer::Outcome::success) ++transfer_.metrics_row().operations;
      on_crossed(transfer_.refusal());
    }

    void on_crossed(Refusal refusal) {
      chunk.refusal = refusal;
      if (is_abandoned_) return finish(ChunkStatus::dropped);
      if (refusal != Refusal::none) return finish(ChunkStatus::refused);
      if (is_write() || copy_locally(State::scattering)) finish(ChunkStatus::done);
    }

    void fail(const Error& cause) {
      chunk.failure = cause;
      finish(ChunkStatus::failed);
    }
    void finish(ChunkStatus status) {
      state_ = State::done;
      complete(status);
    }

    TransferRouter& router_;
    State state_ = State::starting;
    bool is_abandoned_ = false;
    std::byte* stage_ = nullptr;  // The chunk's bytes, contiguous in host memory.
    PinnedBlock pinned_;
    Block packed_;
    GpuJob job_{Callback::to<&StagedChunk::on_gpu>(this)};
    PoolVector<Segment> segments_;
    Transfer transfer_;
    Handle window_;
    std::uint64_t id_ = 0;
  };

  TransferRouter& router_;
};

}  // namespace

std::unique_ptr<Lane> make_stager(TransferRouter& router) { return std::make_unique<Stager>(router); }

}  // namespace weft::detail
