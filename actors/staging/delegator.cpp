// A delegated chunk's way: waiting -> gathering -> with the peer -> scattering -> over. Only one that passes through
// the bounce buffer gathers, if it is a write, or scatters, if it is a read.
#include "actors/staging/delegator.hpp"

#include "actors/staging/bounce_buffer.hpp"
#include "actors/worker/peer.hpp"
#include "actors/worker/worker_core.hpp"

namespace weft::detail {
namespace {

Capabilities describe_delegator(std::size_t max_frame) {
  // A round trip, and the peer's launch.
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

class Delegator final : public Lane {
 public:
  Delegator(Peer& peer, GpuLane& gpu_lane) : peer_(peer), gpu_lane_(gpu_lane) {
    capabilities_ = describe_delegator(peer.message_lane().capabilities().max_frame);
  }

  void start(LaneSink& sink) override { sink_ = &sink; }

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
    jobs_.push_back(*new Job{*this, chunk});
    start_jobs();
  }

  bool abandon(Chunk& chunk) override {
    chunk.is_abandoned = true;
    return std::ranges::find(jobs_, &chunk, &Job::chunk)->abandon();
  }

  void close() override {
    is_closing_ = true;
    for (Job& job : jobs_) job.abandon();
    review_soon();
  }

 private:
  class Job;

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

    Job* job = nullptr;
    const RegionState* region = nullptr;  // Null for the bounce buffer.
    PoolVector<Segment> segments;
    Handle window;
    std::uint64_t id = 0;
  };

  class Job final : public Link<Job>, public Pooled {
   public:
    enum class State : std::uint8_t { waiting, gathering, with_peer, withdrawing, scattering, over };

    Job(Delegator& delegator, Chunk& lent) : chunk(&lent), delegator_(delegator), peer_(delegator.peer_) {
      is_bounced_ = !split_by_region();
      if (is_bounced_) parts_.assign(1, {});
    }
    ~Job() {
      if (bounce_ != nullptr) delegator_.bounce_buffer_.give_back();
      if (has_started_) delegator_.requests_ -= parts_.size();
    }

    /// False if it has to wait for earlier ones to end.
    bool try_start() {
      if (delegator_.requests_ + parts_.size() > Delegation::most_requests) return false;
      if (is_bounced_) {
        const std::optional<std::uint8_t> device = gpu_that_reaches(*chunk);
        const Result<std::byte*> part = attempt([&] {
          if (!device) Error{Errc::invalid_argument, "this side's memory is no longer pinned"}.raise();
          return delegator_.bounce_buffer_.take(*device, chunk->range.bytes);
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

    /// Says whether the caller's bytes are free. A read that may have written to them says no until it is reported,
    /// since they would pass for untouched otherwise.
    bool abandon() {
      const bool may_have_landed = !is_write() && has_started_ && (!is_bounced_ || state == State::over);
      if (state == State::waiting) finish(ChunkStatus::dropped);
      if (state == State::with_peer) withdraw(ChunkStatus::dropped);
      if (state != State::over) status = ChunkStatus::dropped;
      return !may_have_landed && (state == State::over || (state == State::withdrawing && is_bounced_));
    }

    void on_answer(Part& part, const Answer& answer) {
      peer_.requests.remove(std::exchange(part.id, 0));
      peer_.domain.keys.withdraw(std::exchange(part.window, {}));
      if (answer.refusal != Refusal::none) {
        chunk->refusal = answer.refusal;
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
      if (std::ranges::all_of(parts_, [&](const Part& part) { return peer_.domain.keys.is_quiet(part.window); }))
        return finish(status);
      peer_.loop.set(delegator_.quiet_timer_, std::chrono::microseconds{100});
    }

    Chunk* chunk;
    State state = State::waiting;
    ChunkStatus status = ChunkStatus::done;

   private:
    [[nodiscard]] bool is_write() const noexcept { return chunk->direction == Direction::write; }

    /// False if the peer cannot map them all.
    bool split_by_region() {
      Part* part = nullptr;
      return delegator_.for_each_mappable(*chunk, [&](const Segment& segment, const RegionState& region) {
        if (part == nullptr || part->region != &region) {
          const auto known = std::ranges::find(parts_, &region, &Part::region);
          part = known != parts_.end() ? &*known : &parts_.emplace_back();
          part->region = &region;
        }
        part->segments.push_back(segment);
      });
    }

    /// Calls `visit(segment, its place in the bounce buffer)`.
    template <class Visit>
    void for_each_bounced(Visit visit) const {
      std::byte* at = bounce_;
      chunk->range.for_each([&](const Segment& segment) { visit(segment, std::exchange(at, at + segment.size)); });
    }

    void copy_locally(State next) {
      state = next;
      CopyList copies;
      copies.reserve_more(chunk->range.count);
      for_each_bounced([&](const Segment& segment, std::byte* at) {
        copies.add(is_write() ? at : segment.local, is_write() ? segment.local : at, segment.size);
      });
      const GpuMove move = chunk->location.is_gpu() ? GpuMove::between_gpus
                           : is_write()             ? GpuMove::to_gpu
                                                    : GpuMove::to_host;
      peer_.worker.gpu().copy(job_, delegator_.bounce_buffer_.allocation().device, move, copies.all(),
                              chunk->range.count > 1 ? CopyWay::by_kernel : CopyWay::cheapest);
    }

    void on_gpu() {
      chunk->failure = job_.failure;
      if (job_.failure) return finish(ChunkStatus::failed);
      if (state == State::gathering && status == ChunkStatus::done) return ask_peer();
      finish(status);
    }

    void ask_peer() {
      state = State::with_peer;
      if (is_bounced_) {
        PoolVector<Segment>& segments = parts_[0].segments;
        for_each_bounced(
            [&](const Segment& segment, std::byte* at) { segments.push_back({at, segment.offset, segment.size}); });
      }
      unanswered_ = parts_.size();
      for (Part& part : parts_) {
        if (ask_for(part)) continue;
        chunk->failure = keys_used_up();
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
                                    .shared = is_bounced_ || chunk->location.is_gpu() ? nullptr : part.region,
                                    .gpu = is_bounced_ ? &delegator_.bounce_buffer_.allocation() : part.region->gpu(),
                                    .region = part.region});
      if (!part.window) return false;
      part.job = this;
      part.id = peer_.requests.add(part);
      Block frame{sizeof(Delegated) + part.segments.size() * sizeof(DelegatedExtent)};
      std::byte* at = put_bytes(
          frame.data(),
          bytes_of(Delegated{.direction = chunk->direction, .id = part.id, .key = chunk->key, .window = part.window}));
      for (const auto& [local, offset, size] : part.segments) {
        at = put_bytes(at, bytes_of(DelegatedExtent{offset, static_cast<std::uint64_t>(local - first),
                                                    static_cast<std::uint32_t>(size)}));
      }
      peer_.outbox.send_block(frame);
      return true;
    }

    void decline(const std::string& reason) {
      delegator_.fallbacks_.push_back("the peer's GPU cannot do the copying: " + reason);
      withdraw(ChunkStatus::unusable);
    }

    void withdraw(ChunkStatus outcome) {
      state = State::withdrawing;
      status = outcome;
      for (Part& part : parts_) {
        if (part.id != 0) peer_.requests.remove(std::exchange(part.id, 0));
        peer_.domain.keys.withdraw(part.window);
      }
      finish_if_quiet();
    }

    void finish(ChunkStatus outcome) {
      state = State::over;
      status = outcome;
      delegator_.review_soon();
    }

    Delegator& delegator_;
    Peer& peer_;
    PoolVector<Part> parts_;
    std::size_t unanswered_ = 0;
    bool is_bounced_ = false;
    bool has_started_ = false;
    std::byte* bounce_ = nullptr;
    GpuJob job_{Callback::to<&Job::on_gpu>(this)};
  };

  void start_jobs() {
    for (Job& job : jobs_) {
      if (job.state == Job::State::waiting && !job.try_start()) return;
    }
  }

  void look_for_quiet() {
    for (Job& job : jobs_) {
      if (job.state == Job::State::withdrawing) job.finish_if_quiet();
    }
  }

  void review_soon() noexcept { peer_.loop.defer(review_); }

  void review() {
    for (const std::string& reason : std::exchange(fallbacks_, {})) sink_->on_fallback(reason);
    for (auto at = jobs_.begin(); (at = std::ranges::find(jobs_, Job::State::over, &Job::state)) != jobs_.end();) {
      Chunk& chunk = *at->chunk;
      const ChunkStatus status = at->status;
      delete &*at;
      sink_->on_chunk(chunk, status);
    }
    start_jobs();
    if (is_closing_ && jobs_.empty()) sink_->on_closed();
  }

  Peer& peer_;
  GpuLane& gpu_lane_;
  LaneSink* sink_ = nullptr;
  BounceBuffer bounce_buffer_{peer_.loop, 2 * Delegation::max_chunk};
  List<Job> jobs_;
  std::size_t requests_ = 0;
  std::vector<std::string> fallbacks_;
  bool is_closing_ = false;
  Timer quiet_timer_{Callback::to<&Delegator::look_for_quiet>(this)};
  Deferred review_{Callback::to<&Delegator::review>(this)};
};

}  // namespace

std::unique_ptr<Lane> make_delegator(Peer& peer, GpuLane& gpu_lane) {
  return std::make_unique<Delegator>(peer, gpu_lane);
}

}  // namespace weft::detail
