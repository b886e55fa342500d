// Checking chunks against the peer's key table, launching them, and having the owner confirm that they hit its memory.
#include "device/ipc/ipc_lane.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include "device/cuda/driver_thread.hpp"
#include "device/ipc/exporter.hpp"
#include "device/ipc/mapping_monitor.hpp"
#include "device/ipc/peer_uses.hpp"
#include "device/ipc/range_checker.hpp"
#include "engine/runtime/timed_poller.hpp"
#include "transports/api/untrusted.hpp"
#include "transports/local/unix_socket.hpp"

namespace weft::detail::cuda {
namespace {

enum Method : std::uint8_t { posted, delegated };

/// A chunk's `lane_state`. Its ranges are checked while it is being copied, unless it goes through `checking_first`.
enum CheckState : std::uint8_t { unchecked, checking_first, checked_first, stale };

Capabilities describe() {
  // On an H100, from the call to its completion.
  constexpr Cost mapped_cost{10'000, 0.0007, 1}, pcie_cost{10'000, 0.02, 1};
  constexpr std::uint64_t any_size = std::uint64_t{1} << 60U;
  Capabilities lane;
  lane.name = IpcLane::name;
  lane.max_segments = SIZE_MAX;
  lane.max_chunk = lane.path_window = any_size;
  lane.path_depth = UseTable::most_jobs;
  lane.paths = {{.name = "this GPU", .rail = {}, .min_chunk = any_size, .is_up = true}};
  for (const Direction direction : {Direction::write, Direction::read}) {
    lane.routes.push_back({lane.name, direction, posted, gpu_memory, gpu_memory, mapped_cost});
    lane.routes.push_back({lane.name, direction, posted, gpu_memory, {MemoryKind::shared}, pcie_cost});
    lane.routes.push_back({lane.name, direction, posted, host_memory, gpu_memory, pcie_cost});
  }
  for (Route& route : lane.routes) {
    route.takes_pages = true;
    route.is_forced = route.local.has(MemoryKind::cuda) && route.remote.has(MemoryKind::cuda);
    route.is_conditional = !route.is_forced;
  }
  lane.remarks = {
      "goes ahead of the table below between GPU memory here and the peer's allocated memory, and between pinned "
      "memory here and its GPU memory"};
  return lane;
}

/// Calls `visit(key, how many of its bytes the chunk needs)` for each of a chunk's keys.
template <class Visit>
void for_each_key(const Chunk& chunk, Visit visit) {
  if (chunk.pages == nullptr) {
    std::uint64_t end = 0;
    chunk.range.for_each([&](const Segment& segment) {
      end = std::max(end, fits(segment.offset, segment.size, UINT64_MAX) ? segment.offset + segment.size : UINT64_MAX);
    });
    return visit(chunk.key, end);
  }
  for (const GridPair& pair : *chunk.pages) {
    for (const Counted* region : pair.remote.regions)
      visit(RemoteState::of(region)->handle, RemoteState::of(region)->size);
  }
}

std::size_t key_count(const Chunk& chunk) noexcept {
  if (chunk.pages == nullptr) return 1;
  std::size_t keys = 0;
  for (const GridPair& pair : *chunk.pages) keys += pair.remote.regions.size();
  return keys;
}

const Handle& first_key(const Chunk& chunk) noexcept {
  return chunk.pages == nullptr ? chunk.key : RemoteState::of(chunk.pages->front().remote.regions.front())->handle;
}

/// Waking the owner's monitor costs a system call. If the copy hides the monitor's delay, that can follow the launch.
bool outlasts_wake_up(const Chunk& chunk) noexcept { return chunk.pages != nullptr && chunk.range.bytes >= 128 * mib; }

/// Whether its owner's next allocation may get the same physical memory while it is mapped here. A copy through such a
/// mapping could then damage that, and not just be lost.
bool may_be_reused(const Import& import) noexcept {
  return import.sharing == Sharing::pool || (import.sharing == Sharing::ipc && import.size() < huge_page);
}

class LinkedLane final : public IpcLane, TimedPoller {
 public:
  LinkedLane(const Environment& environment, std::shared_ptr<local::PeerLink> link)
      : TimedPoller(environment.loop),
        config_(environment.config),
        keys_(environment.domain.keys),
        queue_(*environment.gpu_queue),
        link_(std::move(link)),
        is_in_process_(link_->is_this_process()),
        their_uses_(std::make_shared<PeerUses>(link_)),
        uses_(SharedEnd::mine(*link_).uses),
        vetoes_(*shared_board().vetoes),
        watch_(loop(), link_->socket(), Callback::to<&LinkedLane::on_socket>(this)),
        exporter_(environment.domain, *link_, watch_, [this] { return start_monitor(); }),
        importer_(link_,
                  [this](const IpcMessage& request) {
                    start_monitor();
                    send_vetoes();
                    exporter_.send(request);
                    if (exporter_.is_busy()) keep_polling();
                  }),
        checker_(*link_) {
    capabilities_ = describe();
    keys_.add(their_uses_);
  }

  ~LinkedLane() override {
    SharedEnd::mine(*link_).is_closed = true;
    ::shutdown(link_->socket(), SHUT_WR);  // Not before: the peer takes it to mean that this end's copies are over.
    keys_.retire(*their_uses_);
  }

  GpuAccess reach(const Handle& key, Access access, std::uint64_t extent, std::uint8_t device) override {
    const KeyView view = link_->their_keys().view_of(key);
    if (const Refusal refusal = view.check(access, 0, extent); refusal != Refusal::none)
      return GpuAccess::refused(refusal);
    return is_in_process_ && view.sharing != Sharing::memory_file ? reach_in_process(view, device)
                                                                  : importer_.reach(key, view, device);
  }

  [[nodiscard]] bool is_live(const Handle& key) const noexcept override {
    return link_->their_keys().is_live(key.id());
  }

  [[nodiscard]] Sharing sharing_of(const Handle& key) const noexcept override {
    const KeyView view = link_->their_keys().view_of(key);
    return importer_.is_withheld(view) ? Sharing::other : view.sharing;
  }

  [[nodiscard]] bool trusts_peer() const noexcept override { return link_->trusts_peer(); }

  [[nodiscard]] bool can_map(Sharing sharing) const noexcept override {
    return is_mappable(sharing) || (is_in_process_ && sharing <= Sharing::other);
  }

  [[nodiscard]] bool lacks_kernel_for(const Chunk& chunk) const override {
    if (is_in_process_ || chunk.direction != Direction::write || chunk.pages != nullptr) return false;
    const std::optional<std::uint8_t> device =
        link_->their_keys().view_of(chunk.key).is_guarded != 0 ? gpu_that_reaches(chunk) : std::nullopt;
    if (!device) return false;
    const Result<bool> is_loaded =
        attempt([&] { return Device::get(*device).kind_for_kernels(false, false).has_value(); });
    return is_loaded && !*is_loaded;  // A failure shows when the copy starts.
  }

  [[nodiscard]] bool peer_has_kernels() const noexcept override { return is_in_process_ || their_uses_->has_kernels(); }

  void serve(DelegatedChunk& chunk) override {
    chunk.method = delegated;
    if (state_ != State::open) return end(chunk, ChunkStatus::dropped);
    post(chunk);
  }

  void start(LaneSink& sink) override {
    sink_ = &sink;
    watch_.await_readable();
  }

  [[nodiscard]] bool suits(const Chunk& whole, std::uint64_t operation_bytes) const override {
    if (operation_bytes < least_with_host || lacks_kernel_for(whole)) return false;
    bool are_reached = true;
    const auto look_at = [&](const Handle& key, std::uint64_t /*extent*/) {
      const Sharing theirs = sharing_of(key);
      are_reached &= whole.location.is_gpu() ? theirs == Sharing::memory_file : can_map(theirs);
    };
    if (whole.pages != nullptr) for_each_key(whole, look_at);
    if (whole.pages == nullptr) look_at(whole.key, 0);
    return are_reached && gpu_that_reaches(whole);
  }

  void post(Chunk& chunk) override {
    ready_.push_back(chunk);
    launch_soon();
  }

  void cork(bool is_corked) override {
    is_corked_ = is_corked;
    if (!ready_.empty()) launch_soon();
  }

  bool abandon(Chunk& chunk) override {
    chunk.is_abandoned = true;
    if (!chunk.is_linked()) return false;
    // A read that only waits for its check has filled its buffer, and true would let that pass for untouched.
    const bool may_have_landed = chunk.direction == Direction::read && chunk.was_launched;
    chunk.unlink();
    end(chunk, ChunkStatus::dropped);
    return !may_have_landed;
  }

  void close() override {
    if (state_ != State::open) return;
    state_ = State::closing;
    is_reading_paused_ = false;
    SharedEnd::mine(*link_).is_closed = true;
    exporter_.close();
    for (List<Chunk>* list : {&ready_, &unmapped_, &crowded_out_, &checking_}) {
      while (Chunk* chunk = pop_front(*list)) end(*chunk, ChunkStatus::dropped);
    }
    loop().defer(review_);
  }

 private:
  enum class State : std::uint8_t { open, closing, closed };

  /// The chunks of one kernel. It deletes itself.
  class Launch final : public Pooled, GpuPermit {
   public:
    /// One key that the kernel copies through.
    struct Member {
      std::uint32_t use;
      std::uint64_t entry;
      std::uint64_t size;
      std::shared_ptr<Import> import;  // Until it has started: from then on the import knows the ticket.
    };

    explicit Launch(LinkedLane& lane) noexcept : lane_(lane) { job.permit = this; }

    void drop_members_from(std::size_t first) {
      for (const Member& member : std::span{members}.subspan(first)) lane_.uses_.end(member.use);
      members.resize(first);
      mapped.resize(first);
    }

    void started() {
      ++lane_.launches_;
      for (Member& member : members) {
        lane_.uses_.started(member.use, job.ticket);
        if (member.import) std::exchange(member.import, nullptr)->keep_until(job.ticket);
      }
      for (Chunk* chunk : chunks) {
        chunk->was_launched = true;
        if (chunk->method == delegated) static_cast<DelegatedChunk*>(chunk)->on_started(job.ticket);
      }
    }

    PoolVector<Chunk*> chunks;
    PoolVector<Member> members;
    PoolVector<std::byte*> mapped;  // For each member, the memory behind its key.
    bool needs_veto = false;        // The owner may reuse some of that memory as soon as it has withdrawn a key.
    GpuJob job{Callback::to<&Launch::on_done>(this)};

   private:
    bool allows(Ticket ticket) noexcept override {
      if (first_ticket_ == CompletionBoard::not_started) first_ticket_ = ticket;
      for (const Member& member : members) lane_.uses_.announce(member.use, ticket);
      is_refused_ |= !std::ranges::all_of(members, [&](const Member& member) { return lane_.is_open(member.entry); });
      return !is_refused_;
    }

    void on_done() {
      hint_release(&SharedEnd::mine(*lane_.link_).uses);
      drop_members_from(0);
      lane_.take_answers();
      // An owner that has stopped waiting for this copy may have reused the memory under it.
      const bool is_late = Clock::now() - made_at_ > longest_gpu_copy / 2;
      const bool is_void = is_refused_ || lane_.vetoes_.cover(first_ticket_);
      for (Chunk* chunk : chunks) {
        if (is_void) chunk->lane_state = stale;
        if (is_late && !job.failure && !lane_.are_live(*chunk)) {
          lane_.end(*chunk, ChunkStatus::refused, Refusal::gone);
        } else {
          lane_.on_copied(*chunk, job.failure);
        }
      }
      lane_.ready_.splice(lane_.ready_.begin(), lane_.crowded_out_);
      --lane_.launches_;
      lane_.loop().defer(lane_.review_);
      delete this;
    }

    LinkedLane& lane_;
    Clock::time_point made_at_ = Clock::now();
    Ticket first_ticket_ = CompletionBoard::not_started;  // A veto of a later kernel's covers it too.
    bool is_refused_ = false;
  };

  struct Ended {
    Chunk* chunk;
    ChunkStatus status;
  };
  /// Which GPU copies a chunk, and which way. Chunks that agree on both can share a kernel.
  struct CopyKind {
    std::uint8_t device;
    GpuMove move;
    friend bool operator==(const CopyKind&, const CopyKind&) = default;
  };

  [[nodiscard]] std::optional<CopyKind> kind_of(const Chunk& chunk) const noexcept {
    const bool is_on_gpu = chunk.location.is_gpu();
    const bool is_gpu_there = sharing_of(first_key(chunk)) != Sharing::memory_file;
    const std::optional<std::uint8_t> device = is_on_gpu || is_gpu_there ? gpu_that_reaches(chunk) : std::nullopt;
    if (!device) return std::nullopt;
    if (is_on_gpu && is_gpu_there) return CopyKind{*device, GpuMove::between_gpus};
    return CopyKind{*device, is_on_gpu == (chunk.direction == Direction::write) ? GpuMove::to_host : GpuMove::to_gpu};
  }

  [[nodiscard]] bool is_open(std::uint64_t entry) const noexcept {
    return link_->their_keys().is_live(entry) && SharedEnd::theirs(*link_).is_closed == 0;
  }

  [[nodiscard]] bool are_live(const Chunk& chunk) const {
    bool are_all = true;
    for_each_key(chunk, [&](const Handle& key, std::uint64_t /*extent*/) { are_all &= is_live(key); });
    return are_all;
  }

  void launch_soon() {
    if (is_corked_) return;
    // A GPU that is busy loses nothing by waiting for the end of the turn, when more may have come.
    if (loop().in_turn() && launches_ != 0) return loop().defer(review_);
    launch_all();
  }

  void launch_all() {
    while (!ready_.empty()) {
      const std::optional<CopyKind> kind = kind_of(ready_.front());
      if (!kind) {
        turn_away(*pop_front(ready_), GpuAccess::unmappable("this side's host memory is no longer pinned"));
        continue;
      }
      auto launch = std::make_unique<Launch>(*this);
      if (ready_.front().pages != nullptr) {
        launch_pages(*kind, *launch);
      } else {
        launch_lists(*kind, *launch);
      }
      if (launch->job.is_running()) launch.release()->started();
    }
  }

  void launch_lists(const CopyKind& kind, Launch& launch) {
    // A launch ends as a whole. One that keeps the bus busy gains nothing from more, and the first layers of a cache
    // should not wait for the last.
    const std::uint64_t enough_bytes = is_over_pcie(kind.move) ? 8 * mib : UINT64_MAX;
    std::uint64_t bytes = 0;
    CopyList copies;
    do {
      Chunk& chunk = *pop_front(ready_);
      if (!admit(chunk, kind.device, launch)) continue;
      copies.reserve_more(chunk.range.count);
      const bool is_write = chunk.direction == Direction::write;
      chunk.range.for_each([&, remote = launch.mapped.back()](const Segment& segment) {
        std::byte* theirs = remote + segment.offset;
        copies.add(is_write ? theirs : segment.local, is_write ? segment.local : theirs, segment.size);
        bytes += segment.size;
      });
    } while (bytes < enough_bytes && !ready_.empty() && ready_.front().pages == nullptr &&
             kind_of(ready_.front()) == kind);
    checker_.send();
    if (launch.chunks.empty()) return;
    const bool is_plain = launch.chunks.size() == 1 && !launch.chunks[0]->spans_regions && !launch.needs_veto;
    queue_.copy(launch.job, kind.device, kind.move, copies.all(), is_plain ? CopyWay::cheapest : CopyWay::by_kernel);
  }

  void launch_pages(const CopyKind& kind, Launch& launch) {
    Chunk& chunk = *pop_front(ready_);
    const bool is_admitted = admit(chunk, kind.device, launch);
    const bool is_long = is_admitted && outlasts_wake_up(chunk);
    if (!is_long) checker_.send();
    if (is_admitted) queue_.copy(launch.job, kind.device, kind.move, chunk.direction, *chunk.pages, launch.mapped);
    if (is_long) checker_.send();
  }

  /// Adds a chunk and its keys to a launch. False if it has ended, or has to wait.
  bool admit(Chunk& chunk, std::uint8_t device, Launch& launch) {
    if (lacks_kernel_for(chunk)) {
      turn_away(chunk, GpuAccess::unmappable("it takes Weft's kernels, which a registration of GPU memory loads"));
      return false;
    }
    const std::size_t first = launch.members.size(), keys = key_count(chunk);
    if (!uses_.has_room(keys)) {
      crowded_out_.push_back(chunk);
      return false;
    }
    if (first == 0) {
      if (monitor_ && !outlasts_wake_up(chunk)) checker_.announce();
      launch.members.reserve(keys);
      launch.mapped.reserve(keys);
    }
    // It goes on past a key that is not mapped yet, so that all of them are asked for at once.
    std::optional<GpuAccess> obstacle;
    for_each_key(chunk, [&](const Handle& key, std::uint64_t extent) {
      std::optional<GpuAccess> found = begin_use(chunk, key, extent, device, launch);
      if (found && (!obstacle || obstacle->state < found->state)) obstacle = std::move(found);
    });
    if (obstacle) {
      turn_away(chunk, *obstacle);
    } else if (chunk.lane_state != checked_first && ask_owner(chunk, launch, first)) {
      chunk.lane_state = checking_first;
      checking_.push_back(chunk);
      keep_polling();
    } else if (chunk.method == delegated && static_cast<DelegatedChunk&>(chunk).begin_use() != Refusal::none) {
      end(chunk, ChunkStatus::refused);
    } else {
      launch.chunks.push_back(&chunk);
      return true;
    }
    launch.drop_members_from(first);
    return false;
  }

  /// Adds one of its keys if that is mapped, and holds at least `extent` bytes. Otherwise says what is in the way.
  std::optional<GpuAccess> begin_use(const Chunk& chunk, const Handle& key, std::uint64_t extent, std::uint8_t device,
                                     Launch& launch) {
    GpuAccess found = reach(key, access_for(chunk.direction), extent, device);
    if (!found.is_mapped()) return found;
    if (!is_open(key.id())) return GpuAccess::refused(Refusal::gone);
    launch.members.push_back({uses_.begin(key.id(), CompletionBoard::done), key.id(), extent, std::move(found.import)});
    // A released region's memory file is never reused, and no part of this process is stopped without the rest.
    launch.needs_veto |= !is_in_process_ && (found.view.is_guarded != 0 || found.view.file() == 0);
    launch.mapped.push_back(found.view.mapped);
    launch.job.needs_primary_context |= found.how.needs_primary_context;
    return std::nullopt;
  }

  /// Asks the owner whether the memory behind the launch's keys, from `first` on, is still allocated. True if the chunk
  /// has to wait for the answers before it is copied.
  bool ask_owner(Chunk& chunk, const Launch& launch, std::size_t first) {
    bool must_wait = false;
    for (std::size_t index = first; index < launch.members.size(); ++index) {
      const Import* import = launch.members[index].import.get();
      if (import == nullptr || import->sharing == Sharing::memory_file) continue;
      must_wait |= may_be_reused(*import);
      const auto start = static_cast<std::uint64_t>(launch.mapped[index] - import->data());
      // The owner looks at each physical allocation in a range, so a few segments are cheaper to name one by one.
      if (chunk.pages == nullptr && 2 * chunk.range.count < import->pieces()) {
        chunk.range.for_each([&](const Segment& segment) {
          checker_.ask(chunk, {import->allocation, start + segment.offset, segment.size});
        });
      } else {
        checker_.ask(chunk, {import->allocation, start, launch.members[index].size});
      }
    }
    return must_wait;
  }

  /// For a chunk whose memory is not mapped: ends it, or makes it wait.
  void turn_away(Chunk& chunk, const GpuAccess& found) {
    if (found.state == GpuAccess::State::unmappable) {
      // A plan comes back as segments, and those of the memory in question meet this again.
      if (chunk.pages == nullptr)
        fallbacks_.push_back("the peer's memory is staged, because it cannot be mapped: " + found.reason);
      end(chunk, ChunkStatus::unusable);
    } else if (found.state == GpuAccess::State::refused && !SharedEnd::theirs(*link_).is_closed) {
      end(chunk, ChunkStatus::refused, found.refusal);
    } else {
      unmapped_.push_back(chunk);  // Or it waits for the end of the connection, which is then the cause to report.
      keep_polling();
    }
  }

  void on_copied(Chunk& chunk, const Error& failure) {
    chunk.failure = failure;
    if (failure) return end(chunk, ChunkStatus::failed);
    if (chunk.lane_mark == 0) return on_checked(chunk);
    if (chunk.is_abandoned || state_ != State::open) return end(chunk, ChunkStatus::dropped);
    checking_.push_back(chunk);
    keep_polling();
  }

  bool take_answers() {
    return checker_.take_answers([&](Chunk& chunk, std::uint64_t allocation, RangeState state) {
      if (state != RangeState::intact) {
        importer_.on_stale(allocation, state);
        chunk.lane_state = stale;
      }
      if (chunk.lane_mark != 0 || !chunk.is_linked()) return;  // One that is in no list is being copied.
      chunk.unlink();
      on_checked(chunk);
    });
  }

  void on_checked(Chunk& chunk) {
    if (chunk.lane_state != stale && chunk.lane_state != checking_first) return end(chunk, ChunkStatus::done);
    if (chunk.is_abandoned || state_ != State::open) return end(chunk, ChunkStatus::dropped);
    // A stale one starts over, and is then refused, or mapped afresh if its memory is still there.
    chunk.lane_state = chunk.lane_state == stale ? unchecked : checked_first;
    ready_.push_back(chunk);
    loop().defer(review_);
  }

  void end(Chunk& chunk, ChunkStatus status, Refusal refusal = Refusal::none) {
    checker_.forget(chunk);
    chunk.refusal = refusal;
    ended_.push_back({&chunk, status});
    loop().defer(review_);
  }

  void review() {
    launch_all();
    for (const std::string& reason : std::exchange(fallbacks_, {})) sink_->on_fallback(reason);
    for (const auto& [chunk, status] : std::exchange(ended_, {})) {
      if (chunk->method == delegated) {
        static_cast<DelegatedChunk*>(chunk)->on_end(status);
      } else {
        sink_->on_chunk(*chunk, status);
      }
    }
    if (state_ != State::closing || launches_ != 0 || !ended_.empty()) return;
    state_ = State::closed;
    sink_->on_closed();
  }

  bool poll() override {
    bool has_worked = take_answers();
    if (const std::uint64_t done = DriverThread::tasks_done(); std::exchange(driver_tasks_seen_, done) != done) {
      on_socket();
      has_worked = true;
    }
    if (checking_.empty() && unmapped_.empty() && !exporter_.is_busy() && !is_reading_paused_) {
      stop_polling();
    } else if (has_worked) {
      keep_polling();
    }
    return has_worked;
  }

  void on_socket() {
    if (state_ != State::open) return;
    exporter_.flush();
    local::Received::Status status = local::Received::Status::empty;
    for (unsigned budget = 64; budget != 0 && !importer_.is_congested(); --budget) {
      IpcMessage message;
      local::Received received =
          local::receive_message(link_->socket(), std::as_writable_bytes(std::span{&message, 1}));
      if (status = received.status; status != local::Received::Status::message) break;
      if (received.size != sizeof message || message.kind > IpcMessage::Kind::vetoes)
        return sink_->on_lost(error_for("sent a message that is cut short, or of an unknown kind"));
      if (message.kind == IpcMessage::Kind::request && exporter_.is_ignored())
        return sink_->on_lost(
            error_for("goes on asking for GPU memory, and has left more answers unread than the limit"));
      on_message(message, std::move(received.descriptors[0]));
    }
    ready_.splice(ready_.end(), unmapped_);
    launch_all();
    is_reading_paused_ = importer_.is_congested();
    if (!is_reading_paused_ && status != local::Received::Status::ended) watch_.await_readable();
    if (is_reading_paused_ || exporter_.is_busy()) keep_polling();
  }

  void on_message(IpcMessage message, Fd descriptor) {
    if (message.kind == IpcMessage::Kind::board) return their_uses_->set_board(descriptor);
    if (message.kind == IpcMessage::Kind::vetoes) return their_uses_->set_vetoes(descriptor);
    if (message.kind == IpcMessage::Kind::unmappable) has_sent_vetoes_ = false;  // They may not have arrived.
    if (message.kind != IpcMessage::Kind::request) return importer_.on(message, std::move(descriptor));
    if (their_uses_->can_follow_copies()) return exporter_.on_request(message);
    message.kind = IpcMessage::Kind::unmappable;  // There would be no telling when its copies end.
    message.result = CUDA_ERROR_OPERATING_SYSTEM;
    exporter_.send(message);
  }

  /// Whoever has them could lift another peer's veto, so only a peer gets them that could take them anyway.
  void send_vetoes() {
    if (is_in_process_ || !link_->trusts_peer() || std::exchange(has_sent_vetoes_, true)) return;
    exporter_.send({.kind = IpcMessage::Kind::vetoes}, Fd{::fcntl(shared_board().vetoes_file, F_DUPFD_CLOEXEC, 0)});
  }

  /// Starts the monitor, unless it runs. Throws.
  const std::shared_ptr<ExportTable>& start_monitor() {
    if (!exports_) exports_ = ExportTable::make(link_);
    if (!monitor_) monitor_.emplace(*link_, *exports_, importer_, config_.spin);
    return exports_;
  }

  const Config& config_;
  KeyTable& keys_;
  GpuQueue& queue_;
  std::shared_ptr<local::PeerLink> link_;
  const bool is_in_process_;
  std::shared_ptr<PeerUses> their_uses_;
  Uses uses_;
  const Vetoes& vetoes_;
  Watch watch_;
  Exporter exporter_;
  Importer importer_;
  RangeChecker checker_;
  std::shared_ptr<ExportTable> exports_;
  std::optional<MappingMonitor> monitor_;
  LaneSink* sink_ = nullptr;

  List<Chunk> ready_;
  List<Chunk> unmapped_;     // Waiting for a message, or for the mapping thread.
  List<Chunk> crowded_out_;  // Waiting for room in the table of uses.
  List<Chunk> checking_;     // Waiting for the owner's answers, before or after the copy.
  PoolVector<Ended> ended_;
  std::vector<std::string> fallbacks_;
  unsigned launches_ = 0;
  std::uint64_t driver_tasks_seen_ = 0;
  bool is_reading_paused_ = false;
  bool is_corked_ = false;
  bool has_sent_vetoes_ = false;
  State state_ = State::open;
  Deferred review_{Callback::to<&LinkedLane::review>(this)};
};

}  // namespace

std::unique_ptr<Lane> IpcLane::make(const Environment& environment, local::PeerLink link) {
  return std::make_unique<LinkedLane>(environment, std::make_shared<local::PeerLink>(std::move(link)));
}

}  // namespace weft::detail::cuda
