// Moves memory that only the peer's own GPU reaches, such as its pinned memory, or virtual memory without a
// shareable handle. This side opens windows on its bytes, and the peer maps those and copies in reverse.
//
// If the peer cannot map this side's memory either, the bytes pass through a bounce buffer on this side's GPU, which
// it can.
#include "actors/peer/copy_wait.hpp"
#include "actors/staging/software_lane.hpp"

namespace weft::detail {
namespace {

/// GPU memory that one peer may map, handed out in parts. It fills from the start, and starts over once all parts are
/// back, so two processes on one GPU take turns for whole batches. It is given back to the driver when it has been
/// idle.
class BounceBuffer : Immovable {
 public:
  explicit BounceBuffer(EventLoop& loop) noexcept : loop_(loop) {}

  /// Null if it has no room until parts come back. Throws if the GPU has none.
  std::byte* take(std::uint8_t device, std::uint64_t size) {
    if (parts_ == 0 && (!memory_ || memory_->device != device)) {
      memory_ = nullptr;
      memory_ = Gpus::get()->allocate_shareable(device, capacity);
    }
    if (memory_->device != device || !fits(used_, size, capacity)) return nullptr;
    idle_.cancel();
    ++parts_;
    return memory_->base + std::exchange(used_, round_up(used_ + size, alignment));
  }
  void give_back() {
    if (--parts_ != 0) return;
    used_ = 0;
    loop_.set(idle_, std::chrono::seconds{1});
  }
  /// While a part is out.
  [[nodiscard]] const GpuAllocation& allocation() const noexcept { return *memory_; }

 private:
  static constexpr std::uint64_t capacity = 2 * Delegation::max_chunk, alignment = 256;

  void on_idle() { memory_ = nullptr; }

  EventLoop& loop_;
  std::shared_ptr<const GpuAllocation> memory_;
  std::uint64_t used_ = 0;
  std::size_t parts_ = 0;
  Timer idle_{Callback::to<&BounceBuffer::on_idle>(this), Timer::Kind::quiet};
};

bool holds(const RegionState& region, const Segment& segment) noexcept {
  return fits(reinterpret_cast<std::uintptr_t>(segment.local) - reinterpret_cast<std::uintptr_t>(region.data()),
              segment.size, region.size());
}

class Delegator final : public SoftwareLane {
 public:
  Delegator(PeerServices& peer, GpuLane& gpu_lane) : SoftwareLane(peer), gpu_lane_(gpu_lane) {
    // The fixed cost is a round trip, and the launch of the peer's kernel.
    constexpr Cost cost{20'000, 0.0007, 30};
    const std::size_t max_frame = peer.outbox().capabilities().max_frame;
    Capabilities& lane = capabilities_;
    lane.name = "cuda_ipc peer copies";
    lane.max_segments = std::min(Delegation::max_segments, (max_frame - sizeof(Delegated)) / sizeof(DelegatedExtent));
    lane.max_chunk = Delegation::max_chunk;
    lane.path_depth = 256;
    lane.path_window = 16 * Delegation::max_chunk;
    lane.paths = {{.name = "the peer's GPU", .rail = {}, .min_chunk = Delegation::max_chunk, .is_up = true}};
    for (const Direction direction : {Direction::write, Direction::read}) {
      lane.routes.push_back({lane.name, direction, 0, gpu_memory, {MemoryKind::heap}, cost});
      lane.routes.push_back({lane.name, direction, 0, any_memory, gpu_memory, cost});
    }
    for (Route& route : lane.routes) route.is_conditional = true;
    lane.remarks = {
        "goes ahead of the table below for the peer's pinned memory, for its GPU memory that CUDA cannot share, and "
        "between allocated memory here and its GPU memory"};
  }

  [[nodiscard]] bool suits(const Chunk& whole, std::uint64_t operation_bytes) const override {
    if (whole.pages != nullptr || !gpu_lane_.trusts_peer()) return false;
    const Sharing theirs = gpu_lane_.sharing_of(whole.key);
    const bool is_private =
        (theirs == Sharing::private_virtual_memory || theirs == Sharing::private_pool) && !gpu_lane_.can_map(theirs);
    if (whole.location.is_gpu() && (is_private || (gpu_lane_.can_map(theirs) && gpu_lane_.lacks_kernel_for(whole))))
      return true;
    if (operation_bytes < GpuLane::least_with_host) return false;
    if (whole.location.is_gpu()) return theirs == Sharing::pinned_host;
    return whole.shared != nullptr || for_each_mappable(whole, [](const Segment&, const RegionState&) {}) ||
           (is_private && gpu_that_reaches(whole));
  }

  void post(Chunk& chunk) override {
    (new DelegatedJob{*this, chunk})->split();
    start_jobs();
  }

 private:
  class DelegatedJob;

  /// Calls `visit(segment, its region)` for each. It stops, and gives false, at one that the peer cannot map.
  template <class Visit>
  bool for_each_mappable(const Chunk& chunk, Visit visit) const {
    bool are_mappable = true;
    const RegionState* region = nullptr;
    chunk.range.for_each([&](const Segment& segment) {
      if (are_mappable && (region == nullptr || !holds(*region, segment))) {
        region = chunk.shared != nullptr ? chunk.shared : chunk.region_holding(segment.local, segment.size);
        are_mappable = region != nullptr && (region->is_shared_in(peer_.domain) ||
                                             (region->gpu() != nullptr && gpu_lane_.can_map(region->sharing())));
      }
      if (are_mappable) visit(segment, *region);
    });
    return are_mappable;
  }

  /// The segments that lie behind one window, and the request for them.
  struct Part final : PendingRequest {
    void on_answer(const Answer& answer) override { job->on_answer(*this, answer); }

    DelegatedJob* job = nullptr;
    const RegionState* region = nullptr;  // Null for the bounce buffer.
    PoolVector<Segment> segments;
    Handle window;
    std::uint64_t id = 0;
  };

  class DelegatedJob final : public Job {
   public:
    DelegatedJob(Delegator& delegator, Chunk& lent) noexcept : Job(delegator, lent), delegator_(delegator) {}
    ~DelegatedJob() override {
      if (bounce_ != nullptr) delegator_.bounce_buffer_.give_back();
      if (has_started_) delegator_.requests_ -= parts_.size();
    }

    void split() {
      // A peer without kernels may write only to the bounce buffer, whose part is kept until its copy has ended.
      is_bounced_ = (!is_write() && !delegator_.gpu_lane_.peer_has_kernels()) || !split_by_region();
      if (is_bounced_) parts_.assign(1, {});
    }

    /// False if the job is waiting, and has to go on waiting for earlier ones to end.
    bool try_start() {
      if (state_ != State::waiting) return true;
      if (delegator_.requests_ + parts_.size() > Delegation::most_requests) return false;
      if (is_bounced_) {
        const std::optional<std::uint8_t> device = gpu_that_reaches(chunk);
        const Result<std::byte*> part = attempt([&] {
          if (!device) Error{Errc::invalid_argument, "this side's memory is no longer pinned"}.raise();
          return delegator_.bounce_buffer_.take(*device, chunk.range.bytes);
        });
        if (!part) {
          decline(part.message());
          return true;
        }
        if (bounce_ = *part; bounce_ == nullptr) return false;
      }
      has_started_ = true;
      delegator_.requests_ += parts_.size();
      is_bounced_&& is_write() ? copy_locally() : cross();
      return true;
    }

    /// A read that may have written to the local bytes does not call them free, or they would pass for untouched.
    bool abandon() override {
      const bool may_have_landed = !is_write() && has_started_ && (!is_bounced_ || state_ == State::done);
      if (state_ == State::waiting) finish(ChunkStatus::dropped);
      if (state_ == State::crossing) withdraw(ChunkStatus::dropped);
      if (state_ != State::done) status_ = ChunkStatus::dropped;
      return !may_have_landed && (state_ == State::done || (state_ == State::withdrawing && is_bounced_));
    }

    void on_answer(Part& part, const Answer& answer) {
      WEFT_ASSERT(state_ == State::crossing);
      peer_.requests().remove(std::exchange(part.id, 0));
      peer_.domain.keys.withdraw(std::exchange(part.window, {}));
      if (answer.refusal != Refusal::none) {
        chunk.refusal = answer.refusal;
        withdraw(ChunkStatus::refused);
      } else if (answer.value == Delegated::declined) {
        decline("the peer cannot map this side's memory. Its log says why");
      } else if (--unanswered_ == 0) {
        is_bounced_ && !is_write() ? copy_locally() : finish(ChunkStatus::done);
      }
    }

    /// The peer starts no copy through a window that has been withdrawn, but one that it has started has to end.
    void finish_if_quiet() {
      if (state_ != State::withdrawing) return;
      // A late copy would spoil a later job's part of the bounce buffer, and that is none of the caller's memory.
      const bool is_patient = is_bounced_ && !peer_.has_ended();
      const auto is_in_use = [&](const Part& part) {
        return is_patient ? !peer_.domain.keys.is_quiet(part.window) : copy_wait_.must_wait(peer_, part.window);
      };
      if (std::ranges::none_of(parts_, is_in_use)) return finish(status_);
      peer_.loop().set(delegator_.quiet_timer_, std::chrono::microseconds{100});
    }

   private:
    /// Makes a part for each region. False if the peer cannot map them all.
    bool split_by_region() {
      Part* part = nullptr;
      return delegator_.for_each_mappable(chunk, [&](const Segment& segment, const RegionState& region) {
        if (part == nullptr || part->region != &region) {
          const auto known = std::ranges::find(parts_, &region, &Part::region);
          part = known != parts_.end() ? &*known : &parts_.emplace_back();
          part->region = &region;
        }
        part->segments.push_back(segment);
      });
    }

    void copy_locally() {
      const GpuMove over_pcie = is_write() ? GpuMove::to_gpu : GpuMove::to_host;
      copy_on_gpu(delegator_.bounce_buffer_.allocation().device,
                  chunk.location.is_gpu() ? GpuMove::between_gpus : over_pcie, bounce_, true);
    }

    void cross() override {
      state_ = State::crossing;
      if (is_bounced_) {
        std::byte* at = bounce_;
        chunk.range.for_each([&](const Segment& segment) {
          parts_[0].segments.push_back({std::exchange(at, at + segment.size), segment.offset, segment.size});
        });
      }
      unanswered_ = parts_.size();
      for (Part& part : parts_) {
        if (ask_for(part)) continue;
        chunk.failure = keys_used_up();
        return withdraw(ChunkStatus::failed);
      }
    }

    bool ask_for(Part& part) {
      std::byte* first = part.segments[0].local;
      std::byte* end = first;
      for (const Segment& segment : part.segments) {
        first = std::min(first, segment.local);
        end = std::max(end, segment.local + segment.size);
      }
      part.window =
          peer_.domain.keys.expose({.data = first,
                                    .size = static_cast<std::uint64_t>(end - first),
                                    .access = is_write() ? Access::read : Access::write,
                                    .is_guarded = !is_bounced_,
                                    .shared = is_bounced_ || chunk.location.is_gpu() ? nullptr : part.region,
                                    .gpu = is_bounced_ ? &delegator_.bounce_buffer_.allocation() : part.region->gpu(),
                                    .region = part.region});
      if (!part.window) return false;
      part.job = this;
      part.id = peer_.requests().add(part);
      Block frame{sizeof(Delegated) + part.segments.size() * sizeof(DelegatedExtent)};
      std::byte* at = put_bytes(
          frame.data(),
          bytes_of(Delegated{.direction = chunk.direction, .id = part.id, .key = chunk.key, .window = part.window}));
      for (const auto& [local, offset, size] : part.segments) {
        at = put_bytes(at, bytes_of(DelegatedExtent{offset, static_cast<std::uint64_t>(local - first),
                                                    static_cast<std::uint32_t>(size)}));
      }
      peer_.outbox().send_bytes(frame.bytes());
      return true;
    }

    void decline(const std::string& reason) {
      delegator_.fallbacks_.push_back("the peer's GPU cannot do the copying: " + reason);
      withdraw(ChunkStatus::unusable);
    }

    void withdraw(ChunkStatus outcome) {
      state_ = State::withdrawing;
      status_ = outcome;
      for (Part& part : parts_) {
        if (part.id != 0) peer_.requests().remove(std::exchange(part.id, 0));
        peer_.domain.keys.withdraw(part.window);
      }
      finish_if_quiet();
    }

    Delegator& delegator_;
    CopyWait copy_wait_;
    PoolVector<Part> parts_;
    std::size_t unanswered_ = 0;
    bool is_bounced_ = false;
    bool has_started_ = false;
    std::byte* bounce_ = nullptr;
  };

  void start_jobs() override {
    for (Job& job : jobs_) {
      if (!static_cast<DelegatedJob&>(job).try_start()) return;
    }
  }
  void look_for_quiet() {
    for (Job& job : jobs_) static_cast<DelegatedJob&>(job).finish_if_quiet();
  }

  GpuLane& gpu_lane_;
  BounceBuffer bounce_buffer_{peer_.loop()};
  std::size_t requests_ = 0;
  Timer quiet_timer_{Callback::to<&Delegator::look_for_quiet>(this)};
};

}  // namespace

std::unique_ptr<Lane> make_delegator(PeerServices& peer, GpuLane& gpu_lane) {
  return std::make_unique<Delegator>(peer, gpu_lane);
}

}  // namespace weft::detail
