// A chunk's way from its key to its completion, and the owner's side of a loan.
#include "transports/fabric/mover.hpp"

#include "engine/support/text.hpp"
#include "transports/fabric/rail.hpp"

namespace weft::detail::fabric {
namespace {

constexpr unsigned most_requests = 256;
constexpr std::size_t most_kept_keys = 64 * 1024;
/// A chunk that has ended this many epochs goes in frames.
constexpr std::uint8_t most_failures = 4;

}  // namespace

Mover::~Mover() {
  for (auto& [handle, key] : keys_) held_.splice(held_.end(), key.waiting);
  for (List<Job>* jobs : {&held_, &queued_, &parked_, &posted_, &fenced_, &retired_})
    jobs->clear_and_dispose(std::default_delete<Job>{});
}

EventLoop& Mover::loop() const noexcept { return rail_.owner.environment.loop; }

// Posting.

void Mover::post(Chunk& chunk) {
  auto* job = new Job{*this, chunk};
  chunk.lane_mark = reinterpret_cast<std::uintptr_t>(job);
  if (!chunk.is_repeat) chunk.lane_state = 0;
  held_.push_back(*job);
  if (on_closed_ || !rail_.is_serving())
    return cut_short(*job, on_closed_ ? ChunkStatus::dropped : ChunkStatus::path_lost);
  if (rail_.is_ready()) admit(*job);
}

void Mover::admit(Job& job) {
  const auto [found, is_new] = keys_.try_emplace(job.chunk.key);
  job.key = &found->second;
  ++job.key->users;
  if (job.key->loan) return start(job);
  job.unlink();
  job.key->waiting.push_back(job);
  if (!is_new) return;
  ++awaited_;
  rail_.tell(ControlType::borrow, bytes_of(KeyWish{job.chunk.key, rail_.owner.sites.of_remote(job.chunk.key)}));
}

void Mover::start(Job& job) {
  Chunk& chunk = job.chunk;
  const KeyLoan& loan = *job.key->loan;
  const KeyView view{.id = 1, .size = loan.size, .access = loan.access};
  chunk.refusal = loan.refusal;
  chunk.range.for_each([&](const Segment& segment) {
    if (chunk.refusal == Refusal::none)
      chunk.refusal = view.check(access_for(chunk.direction), segment.offset, segment.size);
  });
  if (chunk.refusal != Refusal::none) return cut_short(job, ChunkStatus::refused);
  if (loan.is_lent == 0) {
    chunk.failure = job.key->why_not_lent;
    return cut_short(job, ChunkStatus::unusable);
  }
  job.needs_gpu_flush = loan.needs_gpu_flush != 0;
  job.unlink();
  queued_.push_back(job);
  pump();
}

void Mover::pump() {
  if (queued_.empty()) return;
  Station& station = *rail_.station();
  // An idle provider starts at once. A busy one loses nothing if these wait for more to join them.
  const bool may_wait = station.port().most_joined() > 1 && (loop().in_turn() || requests_ >= Mark::max_pieces);
  while (!queued_.empty() && requests_ < most_requests) {
    Job& job = queued_.front();
    try {
      if (job.rest.bytes != 0 && !post_piece(job)) parked_.push_back(*pop_front(queued_));
      if (job.rest.bytes != 0) continue;
      if (job.slot) tell_marks(job, job.chunk.tally);
      cut_short(job, ChunkStatus::done);
    } catch (const Exception& failure) {
      if (station.port().is_closed()) return;  // The rail is about to hear of it.
      job.chunk.failure = failure.error();
      cut_short(job, ChunkStatus::unusable);
    }
  }
  may_wait ? station.flush_soon() : station.flush(rail_);
}

/// False if it has to wait for a registration.
bool Mover::post_piece(Job& job) {
  SegmentRange& rest = job.rest;
  const Segment& segment = *rest.first;
  std::uint64_t size = std::min({segment.size - rest.skip, rest.bytes, rail_.station()->port().largest_request()});
  if (size != 0) {
    Request* request = prepare(job, segment.local + rest.skip, size);
    if (request == nullptr) return false;
    if (!job.has_begun) begin(job);
    request->owner = &job;
    request->local.iov_len = size;
    request->address = job.key->loan->base + segment.offset + rest.skip;
    request->key = job.key->loan->key;
    if (job.slot) {
      request->mark = rail_.next_mark(*job.slot);
      ++job.untold_marks;
    }
    ++job.requests;
    ++requests_;
    rail_.queue(*request);
  }
  rest.bytes -= size;
  rest.skip += size;
  if (rest.skip == segment.size) rest = {rest.first + 1, 0, rest.bytes, rest.count - 1};
  return true;
}

void Mover::begin(Job& job) {
  const Chunk& chunk = job.chunk;
  job.has_begun = true;
  job.station = rail_.station();
  if (chunk.tally == 0 || chunk.direction != Direction::write) return;
  const Port& port = job.station->port();
  const bool may_be_copied =
      port.needs_descriptors() && chunk.regions.empty() && chunk.range.first->size < worth_registering;
  job.slot = rail_.marks().take_slot(chunk.range.count +
                                     chunk.range.bytes / (may_be_copied ? max_message : port.largest_request()));
}

/// Says what the marks so far stand for. With a tally of 0 the peer only keeps its count right.
void Mover::tell_marks(Job& job, std::uint32_t tally) {
  const MarkedChunk marked{job.chunk.key, tally, job.slot.value_or(0), std::exchange(job.untold_marks, 0)};
  rail_.tell(ControlType::marked, bytes_of(marked));
}

/// Makes those local bytes, or the first of them, reachable for the provider: as they are, in a region, by a
/// registration, or by a copy. Null while a thread registers the region.
Request* Mover::prepare(const Job& job, std::byte* data, std::uint64_t& size) {
  const Chunk& chunk = job.chunk;
  Station& station = *rail_.station();
  Port& port = station.port();
  RdmaMetrics& metrics = rail_.owner.metrics;
  const bool is_read = chunk.direction == Direction::read;
  const Work::Kind kind = is_read ? Work::Kind::read : Work::Kind::write;
  const bool is_gpu = chunk.location.is_gpu();
  const RegionState* region = is_gpu || port.wants_descriptors() ? chunk.region_holding(data, size) : nullptr;
  if (region != nullptr && is_read && !region->is_writable()) region = nullptr;
  if (is_gpu && region == nullptr) make_error(Errc::unreachable, "the list's regions of GPU memory overlap").raise();
  void* descriptor = nullptr;
  if (region != nullptr) {
    // A provider that can do without may still be able to pin this part of the region.
    const Result<std::optional<void*>> described = port.describe(*region, metrics);
    if (described && !*described) return nullptr;
    if (described || is_gpu || port.needs_descriptors()) descriptor = described.value().value_or(nullptr);
  }
  const bool is_bare = region == nullptr && port.needs_descriptors();
  const bool is_copied = is_bare && job.rest.first->size < worth_registering;
  Request& request = station.prepare(rail_, kind, is_copied, metrics);
  if (is_copied) {
    size = std::min<std::uint64_t>(size, max_message);
    metrics.bytes_copied += size;
    is_read ? void(request.copy_to = data) : void(std::memcpy(request.buffer->data, data, size));
    return &request;
  }
  if (is_bare) {
    const Result<void*> registered = port.describe(&request, {data, size}, is_read, metrics);
    if (!registered) station.recycle(request);
    descriptor = registered.value();
    request.has_registration = true;
  }
  request.local.iov_base = data;
  request.descriptor = descriptor;
  return &request;
}

// Completing.

void Mover::on_done(const Request& request, bool is_first_failure) {
  Job& job = *static_cast<Job*>(request.owner);
  --job.requests;
  --requests_;
  if (request.error == 0) {
    if (request.copy_to != nullptr) std::memcpy(request.copy_to, request.buffer->data, request.local.iov_len);
    if (job.requests == 0 && job.rest.bytes == 0) retire(job);
    return pump();
  }
  if (is_first_failure && ++job.chunk.lane_state >= most_failures) {
    job.chunk.failure =
        make_error(Errc::unreachable, "requests keep failing: ", Library::get().describe(request.error));
    job.status = ChunkStatus::unusable;
  }
  if (is_first_failure) rail_.restart();
  cut_short(job, ChunkStatus::path_lost);
}

/// Posts no more of it. Its first failure counts.
void Mover::cut_short(Job& job, ChunkStatus status) {
  if (job.status == ChunkStatus::done) job.status = status;
  job.rest = {};
  if (job.requests == 0) return retire(job);
  job.unlink();
  posted_.push_back(job);
}

/// The provider has let go of it.
void Mover::retire(Job& job) {
  job.unlink();
  const bool may_still_land = job.has_begun && job.chunk.direction == Direction::write &&
                              job.status != ChunkStatus::done && rail_.awaits_peer() && !on_closed_;
  (may_still_land ? fenced_ : retired_).push_back(job);
  loop().defer(report_);
}

void Mover::report() {
  LaneSink& sink = *rail_.owner.sink;
  rail_.owner.report_change();  // Or a chunk would come straight back to a rail that is down.
  for (const Handle& handle : offered_) {
    if (const auto found = keys_.find(handle); found != keys_.end()) give_back_if_due(handle, found->second);
  }
  offered_.clear();
  // The sink may abandon others, so the search begins anew each time.
  const auto is_untold = [](const Job& job) { return job.owes_release; };
  for (auto at = fenced_.begin(); (at = std::ranges::find_if(fenced_, is_untold)) != fenced_.end();) {
    at->owes_release = false;
    sink.on_released(at->chunk);
  }
  while (!retired_.empty()) {
    if (const std::optional<std::uint8_t> slot = retired_.front().slot) {
      tell_marks(retired_.front(), 0);  // The put's `TallyEnd` follows, after which a late mark must not count.
      rail_.marks().free_slot(*slot);
    }
    std::unique_ptr<Job> job{pop_front(retired_)};
    Chunk& chunk = job->chunk;
    ChunkStatus status = job->status;
    if (status == ChunkStatus::path_lost && (chunk.is_abandoned || on_closed_)) status = ChunkStatus::dropped;
    if (status == ChunkStatus::done && chunk.method == with_gpu) {
      const bool is_write = chunk.direction == Direction::write;
      if (is_write && job->needs_gpu_flush) rail_.tell(ControlType::flush_to_gpu, bytes_of(chunk.key));
      if (!is_write && chunk.location.is_gpu() && Gpus::get()->needs_rdma_flush(chunk.location.device))
        chunk.failure = Gpus::get()->flush_rdma_writes(chunk.location.device);
      if (chunk.failure) status = ChunkStatus::failed;
    }
    stop_using_key(*job);  // Ahead of any frame that has the peer end the key.
    job.reset();
    if (const Error cause = status != ChunkStatus::failed ? std::exchange(chunk.failure, {}) : Error{})
      sink.on_fallback("the fabric cannot reach some memory, so it is copied: " + cause.message());
    sink.on_chunk(chunk, status);
  }
  if (on_closed_ && posted_.empty() && !std::exchange(is_closed_, true)) (*on_closed_)();
}

// Giving up.

bool Mover::abandon(Chunk& chunk) {
  Job& job = *reinterpret_cast<Job*>(chunk.lane_mark);
  return job.mover.give_up(job);
}

bool Mover::give_up(Job& job) {
  job.chunk.is_abandoned = true;
  if (job.rest.bytes != 0) cut_short(job, ChunkStatus::dropped);
  job.owes_release = job.requests != 0;
  if (job.requests != 0) set_deadline(job);
  return job.requests == 0;
}

/// A card ends its requests by itself, and its port serves other peers too.
void Mover::set_deadline(Job& job) {
  const bool is_card = job.station->port().is_card();
  const std::chrono::milliseconds grace{is_card ? 1000 : on_closed_ ? 0 : 100};
  job.deadline = std::min(job.deadline, time_after(grace));
  if (!deadlines_.is_set() || on_closed_) loop().set(deadlines_, job.deadline);
}

void Mover::check_deadlines() {
  if (rail_.station() != nullptr) rail_.station()->drain();  // The worker may not have been driven for a while.
  const Clock::time_point now = Clock::now();
  Clock::time_point next = Clock::time_point::max();
  bool is_stuck = false;
  for (Job& job : posted_) {
    if (job.deadline <= now) {
      is_stuck |= job.station == rail_.station();
      job.deadline = Clock::time_point::max();
      job.station->give_up_on(rail_);
    }
    next = std::min(next, job.deadline);
  }
  if (next != Clock::time_point::max()) loop().set(deadlines_, next);
  if (is_stuck) rail_.restart();  // Which ends those that the provider has not taken.
}

void Mover::close(Callback on_closed) {
  on_closed_ = on_closed;
  for (auto& [handle, key] : keys_) held_.splice(held_.end(), key.waiting);
  for (List<Job>* jobs : {&held_, &queued_, &parked_, &fenced_}) {
    while (!jobs->empty()) cut_short(jobs->front(), ChunkStatus::dropped);
  }
  for (Job& job : posted_) set_deadline(job);
  loop().defer(report_);
}

// Epochs.

void Mover::on_restart() {
  for (auto& [handle, key] : keys_) held_.splice(held_.end(), key.waiting);
  queued_.splice(queued_.end(), parked_);
  while (!queued_.empty())
    queued_.front().has_begun ? cut_short(queued_.front(), ChunkStatus::path_lost)
                              : held_.push_back(*pop_front(queued_));
  for (List<Job>* jobs : {&held_, &posted_, &fenced_, &retired_}) {
    for (Job& job : *jobs) {
      job.key = nullptr;
      job.slot.reset();
    }
  }
  keys_.clear();
  wished_.clear();
  awaited_ = 0;
}

void Mover::on_registered() {
  std::erase_if(wished_, [&](const auto& wish) { return try_lend({wish.first, wish.second}, ControlType::loan); });
  queued_.splice(queued_.begin(), parked_);
  pump();
}

void Mover::on_peer_agreed() {
  retired_.splice(retired_.end(), fenced_);
  loop().defer(report_);
  // What a card has left of the last epoch may be meant for a port that is gone.
  for (Job& job : posted_) set_deadline(job);
}

void Mover::on_ready() {
  while (!held_.empty()) admit(held_.front());
}

void Mover::on_down() {
  while (!held_.empty()) cut_short(held_.front(), ChunkStatus::path_lost);
  for (Job& job : posted_) set_deadline(job);
}

// Keys.

void Mover::stop_using_key(Job& job) {
  if (job.key == nullptr) return;
  --job.key->users;
  give_back_if_due(job.chunk.key, *job.key);
}

void Mover::give_back_if_due(const Handle& handle, const Borrowed& key) {
  if (key.users != 0 || !key.loan) return;
  if (key.loan->is_lent != 0 && key.loan->is_lasting != 0 && keys_.size() <= most_kept_keys) return;
  if (key.loan->is_lent != 0) rail_.tell(ControlType::give_back, bytes_of(handle));
  keys_.erase(handle);
}

bool Mover::on_loan(Bytes body, bool is_offer) {
  KeyLoan loan;
  if (!take_front(body, loan) || loan.refusal > Refusal::failed || loan.access > Access::read_write) return false;
  if (keys_.contains(loan.handle) == is_offer || (!is_offer && keys_[loan.handle].loan)) return false;
  rail_.owner.sites.learn(loan);
  if (loan.is_elsewhere != 0) {
    if (!is_offer) send_elsewhere(loan.handle);
    return true;
  }
  Borrowed& key = keys_[loan.handle];
  key.loan = loan;
  if (loan.is_lent == 0) key.why_not_lent = make_error(Errc::unreachable, "at the peer, ", failover::reason_in(body));
  if (is_offer) {
    offered_.push_back(loan.handle);
    loop().defer(report_);
    return true;
  }
  --awaited_;
  while (!key.waiting.empty()) start(key.waiting.front());
  give_back_if_due(loan.handle, key);
  return true;
}

/// The chunks that wait for a key go back, to take the rails that suit its memory.
void Mover::send_elsewhere(const Handle& handle) {
  --awaited_;
  Borrowed& key = keys_[handle];
  while (!key.waiting.empty()) cut_short(key.waiting.front(), ChunkStatus::path_lost);
  for (Job& job : retired_) job.key = job.key != &key ? job.key : nullptr;
  keys_.erase(handle);
}

void Mover::offer(const Handle& handle, bool suits) { try_lend({handle, {}}, ControlType::offer, suits); }

/// False if the peer has asked, and has to wait for a registration.
bool Mover::try_lend(const KeyWish& wish, ControlType as, bool suits) {
  if (rail_.station() == nullptr) return true;
  Port& port = rail_.station()->port();
  KeyLoan loan{.handle = wish.handle};
  Error failure;
  {
    const KeyTable::Pin pin{rail_.owner.environment.domain.keys, wish.handle, Access::none, KeyTable::Reach::gpu_too};
    loan.refusal = pin && pin->gpu != nullptr && !Gpus::get()->is_intact(*pin->gpu) ? Refusal::freed : pin.refusal();
    if (loan.refusal == Refusal::none) {
      loan.site = rail_.owner.sites.of_local(*pin);
      if (as == ControlType::loan) suits = rail_.owner.plan.are_alike(wish.site, loan.site);
      const Result<std::optional<Port::Loan>> way =
          suits ? port.lend(pin, rail_.owner.metrics) : std::optional<Port::Loan>{};
      const Port::Loan* lent = way && *way ? &**way : nullptr;
      loan.is_elsewhere = way && lent == nullptr ? 1 : 0;
      if (loan.is_elsewhere != 0 && suits && as == ControlType::loan) return false;
      failure = way.failure();
      loan.size = pin->size;
      loan.access = pin->access;
      loan.base = lent != nullptr ? lent->base : 0;
      loan.key = lent != nullptr ? lent->key : 0;
      loan.is_lent = lent != nullptr ? 1 : 0;
      loan.is_lasting = pin->region != nullptr && pin->region->is_own_key(wish.handle) ? 1 : 0;
      loan.needs_gpu_flush = pin->gpu != nullptr && Gpus::get()->needs_rdma_flush(pin->gpu->device) ? 1 : 0;
    }
  }
  // The peer asks again in the next epoch.
  if (!port.is_closed()) rail_.tell(as, bytes_of(loan), failure.message());
  return true;
}

bool Mover::flush_to_gpu(const Handle& handle) {
  if (Gpus::get() == nullptr) return true;
  std::optional<std::uint8_t> gpu;
  if (const KeyTable::Pin pin{rail_.owner.environment.domain.keys, handle, Access::none, KeyTable::Reach::gpu_too};
      pin && pin->gpu != nullptr && Gpus::get()->needs_rdma_flush(pin->gpu->device))
    gpu = pin->gpu->device;
  // A failure ends the connection, because no signal may follow data that kernels might not see.
  const Error failure = gpu ? Gpus::get()->flush_rdma_writes(*gpu) : Error{};
  if (failure) rail_.owner.fail(failure);
  return !failure;
}

bool Mover::on_control(ControlType type, Bytes body) {
  if (type == ControlType::loan || type == ControlType::offer) return on_loan(body, type == ControlType::offer);
  if (KeyWish wish; type == ControlType::borrow) {
    if (!take_front(body, wish)) return false;
    if (!try_lend(wish, ControlType::loan)) wished_[wish.handle] = wish.site;
    return true;
  }
  Handle handle;
  if ((type != ControlType::give_back && type != ControlType::flush_to_gpu) || !take_front(body, handle)) return false;
  if (type == ControlType::flush_to_gpu) {
    flush_to_gpu(handle);
  } else if (const KeyTable::Pin pin{rail_.owner.environment.domain.keys, handle, Access::none,
                                     KeyTable::Reach::gpu_too};
             pin && rail_.station() != nullptr) {
    rail_.station()->port().take_back(pin);
  }
  return true;
}

}  // namespace weft::detail::fabric
