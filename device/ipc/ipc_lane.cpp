// Checking chunks against the peer's key table, and launching them.
#include "device/ipc/ipc_lane.hpp"

#include <sys/socket.h>

#include "transports/shm/unix_socket.hpp"
#include "transports/untrusted.hpp"

namespace weft::detail::cuda {
namespace {

/// On an H100, from the call to its completion.
constexpr Cost mapped_cost{10'000, 0.0007, 1};
constexpr std::uint64_t any_size = std::uint64_t{1} << 60U;

Capabilities describe() {
  Capabilities lane;
  lane.name = IpcLane::name;
  lane.max_segments = SIZE_MAX;
  lane.max_chunk = lane.path_window = any_size;
  lane.path_depth = UseTable::most_jobs;
  lane.paths = {{.name = "this GPU", .rail = {}, .min_chunk = any_size, .is_up = true}};
  for (const Direction direction : {Direction::write, Direction::read}) {
    Route& route = lane.routes.emplace_back(Route{lane.name, direction, 0, gpu_memory, gpu_memory, mapped_cost});
    route.is_forced = route.takes_pages = true;
  }
  lane.remarks = {"GPU memory that CUDA cannot share is staged, and shows as a fallback once it has been met"};
  return lane;
}

/// This lane has no frames, so its table lies where they would.
UseTable& table_in(shm::Ring& ring) noexcept {
  static_assert(sizeof(UseTable) <= sizeof ring.data);
  return *reinterpret_cast<UseTable*>(ring.data.data());
}

bool is_inside(const Chunk& chunk, std::uint64_t size) {
  bool are_inside = true;
  chunk.range.for_each([&](const Segment& segment) { are_inside &= fits(segment.offset, segment.size, size); });
  return are_inside;
}

}  // namespace

/// What the peer's GPU is doing with this context's memory.
class IpcLane::PeerUses final : public DirectPeer {
 public:
  explicit PeerUses(std::shared_ptr<shm::PeerLink> link) : link_(std::move(link)) {
    if (link_->is_this_process()) board_ = shared_board().board;
  }

  /// Another process has sent its board before it asks for its first mapping. False if it has sent none.
  [[nodiscard]] bool has_board() const noexcept { return board_ != nullptr; }
  void set_board(const Fd& file) {
    if (has_board() || !file) return;
    Result<Mapping> mapping = attempt([&] { return Mapping::of_file(file.get(), Mapping::Rights::read); });
    if (!mapping || mapping->size() < sizeof(Board)) return;
    mapping_ = std::move(*mapping);
    board_ = reinterpret_cast<const Board*>(mapping_.data());
  }

  [[nodiscard]] bool is_using(std::uint64_t entry) const noexcept override {
    const Board* board = board_;
    const bool is_used = board != nullptr && table_in(link_->incoming()).is_using(entry, *board);
    note_acquire();
    return is_used && !link_->has_ended();
  }

 private:
  std::shared_ptr<shm::PeerLink> link_;
  Mapping mapping_;
  std::atomic<const Board*> board_{nullptr};
};

/// The chunks of one kernel. It deletes itself.
class IpcLane::Launch final : public Pooled {
 public:
  /// One key that the kernel copies through.
  struct Member {
    std::uint32_t use;
    std::shared_ptr<const Import> import;
  };

  explicit Launch(IpcLane& lane) noexcept : lane_(lane) {}

  void started() {
    ++lane_.launches_;
    for (const Member& member : members) lane_.uses_.started(member.use, job.ticket);
  }

  PoolVector<Chunk*> chunks;
  PoolVector<Member> members;
  GpuJob job{Callback::to<&Launch::on_done>(this)};

 private:
  void on_done() {
    note_release();
    for (const Member& member : members) lane_.uses_.end(member.use);
    for (Chunk* chunk : chunks) {
      chunk->failure = job.failure;
      lane_.end(*chunk, job.failure ? ChunkStatus::failed : ChunkStatus::done);
    }
    lane_.ready_.splice(lane_.ready_.begin(), lane_.crowded_out_);
    --lane_.launches_;
    delete this;
  }

  IpcLane& lane_;
};

IpcLane::IpcLane(const Environment& environment, std::shared_ptr<shm::PeerLink> link)
    : loop_(environment.loop),
      keys_(environment.domain.keys),
      queue_(*environment.gpu_queue),
      link_(std::move(link)),
      their_uses_(std::make_shared<PeerUses>(link_)),
      uses_(table_in(link_->outgoing())),
      watch_(loop_, link_->socket(), Callback::to<&IpcLane::on_socket>(this)),
      exporter_(environment, link_->socket(), watch_),
      importer_(link_->their_keys(), [this](const Letter& letter) { exporter_.send(letter); }) {
  capabilities_ = describe();
  keys_.add(their_uses_);
}

IpcLane::~IpcLane() {
  link_->mine().is_closed = true;
  ::shutdown(link_->socket(), SHUT_WR);  // Not before: the peer takes it to mean that this end's copies are over.
  keys_.retire(*their_uses_);
}

void IpcLane::start(LaneSink& sink) {
  sink_ = &sink;
  watch_.await_readable();
}

Reach IpcLane::reach(const Handle& key, Access access, std::uint8_t device) {
  return link_->is_this_process() ? reach_in_process(link_->their_keys(), key, access, device)
                                  : importer_.reach(key, access, device);
}

void IpcLane::post(Chunk& chunk) {
  ready_.push_back(chunk);
  launch_soon();
}

void IpcLane::cork(bool is_corked) {
  is_corked_ = is_corked;
  if (!ready_.empty()) launch_soon();
}

void IpcLane::launch_soon() {
  if (is_corked_) return;
  // A GPU that is busy loses nothing by waiting for the end of the turn, when more may have come.
  if (loop_.in_turn() && launches_ != 0) return loop_.defer(review_);
  launch_all();
}

void IpcLane::launch_all() {
  while (!ready_.empty()) {
    auto launch = std::make_unique<Launch>(*this);
    const std::uint8_t device = ready_.front().location.device;
    if (ready_.front().pages != nullptr) {
      launch_pages(*pop_front(ready_), *launch);
    } else {
      CopyList copies;
      while (!ready_.empty() && ready_.front().pages == nullptr && ready_.front().location.device == device) {
        Chunk& chunk = *pop_front(ready_);
        std::byte* remote = admit(chunk, *launch);
        if (remote == nullptr) continue;
        copies.reserve_more(chunk.range.count);
        const bool is_write = chunk.direction == Direction::write;
        chunk.range.for_each([&](const Segment& segment) {
          std::byte* theirs = remote + segment.offset;
          copies.add(is_write ? theirs : segment.local, is_write ? segment.local : theirs, segment.size);
        });
      }
      if (launch->chunks.empty()) continue;
      const bool is_plain = launch->chunks.size() == 1 && !launch->chunks[0]->spans_regions;
      queue_.copy(launch->job, device, GpuMove::between_gpus, copies.all(),
                  is_plain ? CopyWay::cheapest : CopyWay::by_kernel);
    }
    if (launch->job.is_running()) launch.release()->started();
  }
}

void IpcLane::launch_pages(Chunk& chunk, Launch& launch) {
  std::size_t keys = 0;
  for (const GridPair& pair : *chunk.pages) keys += pair.remote.regions.size();
  if (!has_room_for(chunk, keys)) return;
  PoolVector<std::byte*> mapped;
  mapped.reserve(keys);
  launch.members.reserve(keys);
  std::optional<Reach> obstacle;
  for (const GridPair& pair : *chunk.pages) {
    // It goes on past a key that is not mapped yet, so that all of them are asked for at once.
    for (const Counted* region : pair.remote.regions) {
      const RemoteState& key = *RemoteState::of(region);
      Reach found = begin_use(chunk, key.handle, launch, [&](std::uint64_t size) { return key.size <= size; });
      mapped.push_back(found.data);
      if (found.state != Reach::State::mapped && (!obstacle || obstacle->state < found.state))
        obstacle = std::move(found);
    }
  }
  if (obstacle) {
    for (const Launch::Member& member : launch.members) uses_.end(member.use);
    return turn_away(chunk, *obstacle);
  }
  launch.chunks.push_back(&chunk);
  queue_.copy(launch.job, chunk.location.device, chunk.direction, *chunk.pages, mapped);
}

std::byte* IpcLane::admit(Chunk& chunk, Launch& launch) {
  if (!has_room_for(chunk, 1)) return nullptr;
  const Reach found = begin_use(chunk, chunk.key, launch, [&](std::uint64_t size) { return is_inside(chunk, size); });
  if (found.state != Reach::State::mapped) {
    turn_away(chunk, found);
    return nullptr;
  }
  launch.chunks.push_back(&chunk);
  return found.data;
}

bool IpcLane::has_room_for(Chunk& chunk, std::size_t keys) {
  if (uses_.has_room(keys)) return true;
  crowded_out_.push_back(chunk);
  return false;
}

template <class FitsIn>
Reach IpcLane::begin_use(const Chunk& chunk, const Handle& key, Launch& launch, FitsIn fits_in) {
  Reach found = reach(key, access_for(chunk.direction), chunk.location.device);
  if (found.state != Reach::State::mapped) return found;
  const std::uint32_t use = uses_.begin(key.id());
  const bool is_alive = is_live(key) && !link_->theirs().is_closed;
  if (is_alive && fits_in(found.size)) {
    launch.members.push_back({use, std::move(found.import)});
    return found;
  }
  uses_.end(use);
  return {.state = Reach::State::refused, .refusal = is_alive ? Refusal::out_of_bounds : Refusal::gone};
}

void IpcLane::turn_away(Chunk& chunk, const Reach& found) {
  if (found.state == Reach::State::unmappable) {
    // A plan comes back as segments, and those of the memory in question meet this again.
    if (chunk.pages == nullptr)
      fallbacks_.push_back("the peer's GPU memory is staged, because it cannot be mapped: " + found.reason);
    end(chunk, ChunkStatus::unusable);
  } else if (found.state == Reach::State::refused && !link_->theirs().is_closed) {
    end(chunk, ChunkStatus::refused, found.refusal);
  } else {
    unmapped_.push_back(chunk);  // Or it waits for the end of the connection, which is then the cause to report.
  }
}

bool IpcLane::abandon(Chunk& chunk) {
  chunk.is_abandoned = true;
  if (!chunk.is_linked()) return false;
  chunk.unlink();
  end(chunk, ChunkStatus::dropped);
  return true;
}

void IpcLane::end(Chunk& chunk, ChunkStatus status, Refusal refusal) {
  chunk.refusal = refusal;
  ended_.push_back({&chunk, status});
  loop_.defer(review_);
}

void IpcLane::review() {
  launch_all();
  for (const std::string& reason : std::exchange(fallbacks_, {})) sink_->on_fallback(reason);
  for (const auto& [chunk, status] : std::exchange(ended_, {})) sink_->on_chunk(*chunk, status);
  if (is_closing_ && launches_ == 0 && ended_.empty()) sink_->on_closed();
}

void IpcLane::on_socket() {
  if (is_closing_) return;
  exporter_.flush();
  for (unsigned budget = 64; budget != 0; --budget) {
    Letter letter;
    const shm::Received received = shm::receive_message(link_->socket(), std::as_writable_bytes(std::span{&letter, 1}));
    if (received.status == shm::Received::Status::ended) return;
    if (received.status == shm::Received::Status::empty) break;
    if (received.size != sizeof letter || letter.kind > Letter::Kind::forget)
      return sink_->on_lost(error_for("sent a letter that is cut short, or of an unknown kind"));
    if (letter.kind == Letter::Kind::request && exporter_.is_ignored())
      return sink_->on_lost(
          error_for("goes on asking for GPU memory, and has left more answers unread than the limit"));
    if (letter.kind == Letter::Kind::board) {
      their_uses_->set_board(received.descriptors[0]);
    } else if (letter.kind != Letter::Kind::request) {
      importer_.on(letter, received.descriptors[0]);
      ready_.splice(ready_.end(), unmapped_);
      launch_all();
    } else if (their_uses_->has_board()) {
      exporter_.on_request(letter);
    } else {  // There would be no telling when its copies end.
      letter.kind = Letter::Kind::unmappable;
      letter.result = CUDA_ERROR_OPERATING_SYSTEM;
      exporter_.send(letter);
    }
  }
  watch_.await_readable();
}

void IpcLane::close() {
  is_closing_ = true;
  link_->mine().is_closed = true;
  exporter_.close();
  for (List<Chunk>* list : {&ready_, &unmapped_, &crowded_out_}) {
    while (Chunk* chunk = pop_front(*list)) end(*chunk, ChunkStatus::dropped);
  }
  loop_.defer(review_);
}

}  // namespace weft::detail::cuda
