// Moves GPU memory that no lane can reach through pinned buffers, over whichever lane moves host memory.
//
// Several chunks are on their way at once: while one crosses, the next is gathered and the one before is scattered.
// For GPU memory at the peer, this side opens a window on its buffer and asks the peer to read or fill it.
#include "actors/staging/software_lane.hpp"

namespace weft::detail {
namespace {

enum Method : std::uint8_t { with_host_memory, with_gpu_memory };

/// The cost of two trips over PCIe with their launches, and of the lane that moves the host memory between them.
constexpr Cost staged_cost{25'000, 0.2, 20};

class Stager final : public SoftwareLane {
 public:
  explicit Stager(TransferRouter& router) : SoftwareLane(router.peer()), router_(router) {
    const std::size_t max_frame = peer_.outbox().capabilities().max_frame;
    Capabilities& lane = capabilities_;
    lane.name = "staging";
    lane.max_segments = std::min(Staging::max_segments, (max_frame - sizeof(Staged)) / sizeof(PackedExtent));
    lane.max_chunk = Staging::max_chunk;
    lane.path_depth = Staging::depth;
    lane.path_window = 4 * Staging::max_chunk;  // One for each step of the way, and one to spare.
    lane.paths = {{.name = "pinned buffers", .rail = {}, .min_chunk = mib, .is_up = true}};
    for (const Direction direction : {Direction::write, Direction::read}) {
      lane.routes.push_back({"staged", direction, with_host_memory, gpu_memory, host_memory, staged_cost});
      lane.routes.push_back({"staged", direction, with_gpu_memory, any_memory, gpu_memory, staged_cost});
    }
    for (Route& route : lane.routes) route.is_last_resort = true;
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
      if (!is_write() || copy_locally()) cross();
    }

    bool abandon() override {
      if (state_ == State::done || state_ == State::scattering) return state_ == State::done;
      status_ = ChunkStatus::dropped;
      if (state_ == State::gathering) return false;
      peer_.domain.keys.withdraw(std::exchange(window_, {}));
      transfer_.abort();
      // A write may still land, and a flush has to wait for that. So the answer is awaited while it can come.
      if (id_ != 0 && peer_.has_ended()) peer_.requests().remove(std::exchange(id_, 0));
      if (transfer_.is_settled() && id_ == 0) finish(status_);
      return true;
    }

   private:
    /// Copies between the segments and the stage. False if the GPU does that, and the job goes on when it has.
    bool copy_locally() {
      if (pinned_.data() != nullptr) {
        copy_on_gpu(chunk.location.device, is_write() ? GpuMove::to_host : GpuMove::to_gpu, stage_,
                    chunk.spans_regions);
        return false;
      }
      if (packed_.data() == nullptr) return true;
      const CopyList copies = copies_through(stage_);
      for (const GpuCopy& copy : copies.all()) std::memcpy(copy.to, copy.from, copy.size);
      return true;
    }

    void cross() override {
      state_ = State::crossing;
      if (chunk.method == with_gpu_memory) return ask_peer();
      std::byte* at = stage_;
      chunk.range.for_each([&](const Segment& segment) {
        const Segment staged{at, segment.offset, segment.size};
        if (segments_.empty() || !segments_.back().try_append(staged)) segments_.push_back(staged);
        at += segment.size;
      });
      transfer_.start(router_, *this, {chunk.direction, chunk.key, segments_, chunk.range.bytes}, Protocol::staging);
    }

    void ask_peer() {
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
      range.for_each([&](const Segment& segment) { at = put_extent(at, segment); });
      if (is_carried) put_bytes(at, {stage_, range.bytes});
      peer_.outbox().send_bytes(frame.bytes());
    }

    void on_answer(const Answer& answer) override {
      peer_.requests().remove(std::exchange(id_, 0));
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
      WEFT_ASSERT(state_ == State::crossing);
      chunk.refusal = refusal;
      if (status_ == ChunkStatus::dropped) return finish(status_);
      if (refusal != Refusal::none) return finish(ChunkStatus::refused);
      if (is_write() || copy_locally()) finish(ChunkStatus::done);
    }

    TransferRouter& router_;
    std::byte* stage_ = nullptr;  // The chunk's bytes, contiguous in host memory.
    PinnedBlock pinned_;
    Block packed_;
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
