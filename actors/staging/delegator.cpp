// The states of a delegated chunk: waiting -> gathering -> with_peer -> scattering | withdrawing -> done. Only one that
// passes through the bounce buffer gathers, if it is a write, or scatters, if it is a read.
#include "actors/staging/delegator.hpp"

#include "actors/staging/bounce_buffer.hpp"
#include "actors/staging/software_lane.hpp"

namespace weft::detail {
namespace {

Capabilities describe_delegator(std::size_t max_frame) {
  // The fixed cost is a round trip, and the launch of the peer's kernel.
  constexpr Cost cost{20'000, 0.0007, 30};
  Capabilities lane;
  lane.name = "cuda_ipc peer copies";
  lane.max_segments = std::min(Delegation::max_segments, (max_frame - sizeof(Delegated)) / sizeof(DelegatedExtent));
  lane.max_chunk = Delegation::max_chunk;
  lane.path_depth = 256;
  lane.path_window = 16 * Delegation::max_chunk;
  lane.paths = {{.name = "the peer's GPU", .rail = {}, .min_chunk = Delegation::max_chunk, .is_up = true}};
  constexpr KindSet any{MemoryKind::heap, MemoryKind::shared, MemoryKind::cuda};
  for (const Direction direction : {Direction::write, Direction::read}) {
    lane.routes.push_back({lane.name, direction, 0, gpu_memory, {MemoryKind::heap}, cost});
    lane.routes.push_back({lane.name, direction, 0, any, gpu_memory, cost});
  }
  for (Route& route : lane.routes) route.is_conditional = true;
  lane.remarks = {
      "goes ahead of the table below for the peer's pinned memory, for its GPU memory that CUDA cannot share, and "
      "between allocated memory here and its GPU memory"};
  return lane;
}

bool holds(const RegionState& region, const Segment& segment) noexcept {
  return fits(reinterpret_cast<std::uintptr_t>(segment.local) - reinterpret_cast<std::uintptr_t>(region.data()),
              segment.size, region.size());
}

/// One of the chunk's regions that holds the segment, or null.
const RegionState* region_of(const Chunk& chunk, const Segment& segment) noexcept {
  // Regions may overlap, so an earlier one may hold it.
  for (auto at = std::ranges::upper_bound(chunk.regions, segment.local, std::less<>{}, &RegionState::data);
       at != chunk.regions.begin();) {
    if (holds(**--at, segment)) return at->get();
  }
  return nullptr;
}

class Delegator final : public SoftwareLane {
 public:
  Delegator(PeerServices& peer, GpuLane& gpu_lane) : SoftwareLane(peer), gpu_lane_(gpu_lane) {
    capabilities_ = describe_delegator(peer.outbox().capabilities().max_frame);
  }

  [[nodiscard]] bool suits(const Chunk& whole, std::uint64_t operation_bytes) const override {
    if (whole.pages != nullptr) return false;
    const Sharing theirs = gpu_lane_.sharing_of(whole.key);
    const bool is_private =
        (theirs == Sharing::private_virtual_memory || theirs == Sharing::private_pool) && !gpu_lane_.can_map(theirs);
    if (whole.location.is_gpu() && is_private) return true;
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
        region = chunk.shared != nullptr ? chunk.shared : region_of(chunk, segment);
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
      is_bounced_ = !split_by_region();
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
      if (is_bounced_ && is_write()) {
        copy_locally(State::gathering);
      } else {
        ask_peer();
      }
      return true;
    }

    /// A read that may have written to the local bytes does not call them free, or they would pass for untouched.
    bool abandon() override {
      const bool may_have_landed = !is_write() && has_started_ && (!is_bounced_ || state_ == State::done);
      if (state_ == State::waiting) finish(ChunkStatus::dropped);
      if (state_ == State::with_peer) withdraw(ChunkStatus::dropped);
      if (state_ != State::done) outcome_ = ChunkStatus::dropped;
      return !may_have_landed && (state_ == State::done || (state_ == State::withdrawing && is_bounced_));
    }

    void on_answer(Part& part, const Answer& answer) {
      WEFT_ASSERT(state_ == State::with_peer);
      peer_.requests().remove(std::exchange(part.id, 0));
      peer_.domain.keys.withdraw(std::exchange(part.window, {}));
      if (answer.refusal != Refusal::none) {
        chunk.refusal = answer.refusal;
        withdraw(ChunkStatus::refused);
      } else if (answer.value == Delegated::declined) {
        decline("the peer cannot map this side's memory. Its log says why");
      } else if (--unanswered_ == 0 && is_bounced_ && !is_write()) {
        copy_locally(State::scattering);
      } else if (unanswered_ == 0) {
        finish(ChunkStatus::done);
      }
    }

    /// The peer starts no copy through a window that has been withdrawn, but one that it has started has to end.
    void finish_if_quiet() {
      if (state_ != State::withdrawing) return;
      if (std::ranges::all_of(parts_, [&](const Part& part) { return peer_.domain.keys.is_quiet(part.window); }))
        return finish(outcome_);
      peer_.loop().set(delegator_.quiet_timer_, std::chrono::microseconds{100});
    }

   private:
    enum class State : std::uint8_t {
      waiting,
      gathering,    ///< This side's GPU copies the segments into the bounce buffer.
      with_peer,    ///< The peer's GPU copies through the windows.
      withdrawing,  ///< The windows are closed, but a copy through one may still be running.
      scattering,   ///< This side's GPU copies the bounce buffer into the segments.
      done,
    };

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

    void copy_locally(State next) {
      state_ = next;
      const CopyList copies = copies_through(bounce_);
      const GpuMove move = chunk.location.is_gpu() ? GpuMove::between_gpus
                           : is_write()            ? GpuMove::to_gpu
                                                   : GpuMove::to_host;
      peer_.gpu().copy(job_, delegator_.bounce_buffer_.allocation().device, move, copies.all(),
                       chunk.range.count > 1 ? CopyWay::by_kernel : CopyWay::cheapest);
    }

    void on_gpu() {
      WEFT_ASSERT(state_ == State::gathering || state_ == State::scattering);
      chunk.failure = job_.failure;
      if (job_.failure) return finish(ChunkStatus::failed);
      if (state_ == State::gathering && outcome_ == ChunkStatus::done) return ask_peer();
      finish(outcome_);
    }

    void ask_peer() {
      state_ = State::with_peer;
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
                                    .is_guarded = true,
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
      outcome_ = outcome;
      for (Part& part : parts_) {
        if (part.id != 0) peer_.requests().remove(std::exchange(part.id, 0));
        peer_.domain.keys.withdraw(part.window);
      }
      finish_if_quiet();
    }

    void finish(ChunkStatus outcome) {
      state_ = State::done;
      complete(outcome);
    }

    Delegator& delegator_;
    State state_ = State::waiting;
    ChunkStatus outcome_ = ChunkStatus::done;  // What the chunk will complete with, as far as is known.
    PoolVector<Part> parts_;
    std::size_t unanswered_ = 0;
    bool is_bounced_ = false;
    bool has_started_ = false;
    std::byte* bounce_ = nullptr;
    GpuJob job_{Callback::to<&DelegatedJob::on_gpu>(this)};
  };

  void start_jobs() {
    for (Job& job : jobs_) {
      if (!static_cast<DelegatedJob&>(job).try_start()) return;
    }
  }
  void on_jobs_done() override { start_jobs(); }
  void look_for_quiet() {
    for (Job& job : jobs_) static_cast<DelegatedJob&>(job).finish_if_quiet();
  }

  GpuLane& gpu_lane_;
  BounceBuffer bounce_buffer_{peer_.loop(), 2 * Delegation::max_chunk};
  std::size_t requests_ = 0;

  Timer quiet_timer_{Callback::to<&Delegator::look_for_quiet>(this)};
};

}  // namespace

std::unique_ptr<Lane> make_delegator(PeerServices& peer, GpuLane& gpu_lane) {
  return std::make_unique<Delegator>(peer, gpu_lane);
}

}  // namespace weft::detail
