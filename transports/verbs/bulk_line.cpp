// Building chains of RDMA requests, and completing the jobs behind them.
#include "transports/verbs/bulk_line.hpp"

#include "engine/support/text.hpp"
#include "transports/verbs/memory.hpp"

namespace weft::detail::verbs {
namespace {

/// A chain ends with the job that takes it past this, so that completions come often enough to keep the path full.
constexpr std::uint64_t enough_for_a_chain = 64 * kib;
constexpr std::uint64_t bounce_size = 16 * kib;
/// How long an abandoned chunk may keep its buffer before the path is reset.
constexpr std::chrono::milliseconds patience{100};

const RegionState* region_of(const Chunk& chunk, const std::byte* data, std::uint64_t size) noexcept {
  const auto after = std::ranges::upper_bound(chunk.regions, data, std::less<>{}, &RegionState::data);
  if (after == chunk.regions.begin()) return nullptr;
  const RegionState* region = std::prev(after)->get();
  const bool may_use = chunk.direction == Direction::write || region->is_writable();
  return may_use && fits(static_cast<std::uint64_t>(data - region->data()), size, region->size()) ? region : nullptr;
}

}  // namespace

BulkLine::~BulkLine() {
  pair().stop();
  for (List<Job>* jobs : {&queued_, &posted_}) jobs->clear_and_dispose(std::default_delete<Job>{});
}

void BulkLine::add(Chunk& chunk, const Descriptor& target) {
  auto* job = new Job{*this, target};
  job->chunk = &chunk;
  job->rest = chunk.range;
  chunk.lane_mark = reinterpret_cast<std::uintptr_t>(job);
  queued_.push_back(*job);
}

void BulkLine::add(LaneAtomic& atomic, const AtomicRequest& request, const Descriptor& target) {
  auto* job = new Job{*this, target};
  job->atomic = &atomic;
  job->request = request;
  job->rest = {nullptr, 0, sizeof request.operand, 1};
  queued_.push_back(*job);
}

// Chaining.

/// A nearly full queue would cut a list into many short chains, so a job waits for room for a long one.
bool BulkLine::has_room_for(const Job& job) const noexcept {
  const unsigned long_chain = std::min(pair().depth() / 2, CompletionQueue::max_chain - 2);
  return pair().room() > std::clamp<std::size_t>(job.rest.count, 1, long_chain);
}

void BulkLine::flush() {
  while (!queued_.empty()) {
    Job& job = queued_.front();
    // A read pushes only the writes that take its own way over PCIe, so a GPU's have a chain to themselves.
    const Descriptor* gpu_target = job.target->is_gpu != 0 ? job.target.get() : nullptr;
    if (std::exchange(gpu_target_, gpu_target) != gpu_target || !has_room_for(job)) ring();
    if (!has_room_for(job)) return;
    chain(job);
    if (job.rest.bytes == 0) chained_.push_back(*pop_front(queued_));
    if (job.rest.bytes != 0 || chain_bytes_ >= enough_for_a_chain) ring();
  }
  ring();
}

void BulkLine::chain(Job& job) {
  if (!job.has_begun) job.before = pair().ticket();
  try {
    // The last place is for the read that ends the chain.
    while (job.rest.bytes != 0 && pair().room() > 1) job.atomic != nullptr ? chain_atomic(job) : chain_piece(job);
  } catch (const Exception& failure) {
    detour_ = failure.error();
    job.status = ChunkStatus::unusable;
    job.rest = {};
  }
  job.last = pair().ticket();
  job.has_begun = job.last != job.before;
}

void BulkLine::chain_piece(Job& job) {
  QueuePair& mine = pair();
  SegmentRange& rest = job.rest;
  const Segment& segment = *rest.first;
  const std::uint64_t offset = segment.offset + rest.skip;
  std::byte* data = segment.local + rest.skip;
  const Door* door = job.target->door(rail_, offset);
  if (door == nullptr) make_error(Errc::unreachable, "at the peer, ", job.target->no_door.message()).raise();
  std::uint64_t size = std::min({segment.size - rest.skip, rest.bytes, door->end - offset, mine.max_message()});

  const bool is_write = job.chunk->direction == Direction::write;
  const bool is_inline = is_write && size <= mine.max_inline() && !job.chunk->location.is_gpu();
  const ibv_sge piece = is_inline ? ibv_sge{} : reach(job, data, size);
  if (!is_inline) size = piece.length;
  // One request has many pieces here, but one range there.
  const bool follows_last = last_job_ == &job && !is_inline && mine.last().wr.rdma.rkey == door->key &&
                            mine.last().wr.rdma.remote_addr + last_size_ == door->base + offset &&
                            static_cast<unsigned>(mine.last().num_sge) < mine.max_pieces() &&
                            last_size_ + size <= mine.max_message();
  if (!follows_last) {
    mine.add(is_write ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ).wr.rdma = {door->base + offset, door->key};
    last_size_ = 0;
  }
  is_inline ? mine.add_inline(data, size) : mine.add_piece(piece);
  last_job_ = is_inline ? nullptr : &job;
  last_size_ += size;
  chain_bytes_ += size;
  if (is_write) {
    const bool reads_back = gpu_target_ != nullptr && allows(gpu_target_->access, Access::read);
    flush_at_ = reads_back ? Place{door->base + offset + size - 1, door->key} : flush_word();
  }

  rest.bytes -= size;
  rest.skip += size;
  if (rest.skip == segment.size) rest = {rest.first + 1, 0, rest.bytes, rest.count - 1};
}

/// How the card gets at those bytes, or at the first of them.
ibv_sge BulkLine::reach(Job& job, std::byte* data, std::uint64_t size) {
  const Chunk& chunk = *job.chunk;
  Card& card = pair().queue().card();
  if (const RegionState* region = region_of(chunk, data, size)) {
    const EnrolledRegion& enrolled = EnrolledRegion::of(*region, card, metrics_);
    if (!enrolled.failure()) {
      const Registration& part = enrolled.find(data, size);
      return part.piece(data, size);
    }
    if (chunk.location.is_gpu()) enrolled.failure().raise();
    detour_ = enrolled.failure();
  } else if (chunk.location.is_gpu()) {
    make_error(Errc::unreachable, "the list's regions of GPU memory overlap").raise();
  } else if (job.rest.first->size >= worth_registering && size > bounce_size) {
    size = std::min(size, card.limits().max_mr_size);
    const unsigned access = any_order | (chunk.direction == Direction::read ? IBV_ACCESS_LOCAL_WRITE : 0);
    const Result<void> enrolled = attempt([&] { job.registrations.push_back(card.enrol(data, size, access)); });
    if (enrolled) {
      ++metrics_.registrations;
      return job.registrations.back().piece(data, size);
    }
    detour_ = enrolled.failure();
  }
  return bounce(job, data, std::min(size, bounce_size));
}

ibv_sge BulkLine::bounce(Job& job, std::byte* data, std::uint64_t size) {
  Card& card = pair().queue().card();
  if (job.buffers.empty() || job.buffers.back().used + size > bounce_size) job.buffers.push_back(buffers_.take(card));
  Buffer& buffer = job.buffers.back();
  const ibv_sge piece = buffer.piece(card, buffer.used, size);
  std::byte* copy = buffer.data + std::exchange(buffer.used, buffer.used + size);
  if (job.chunk->direction == Direction::write) {
    std::memcpy(copy, data, size);
  } else {
    job.landings.push_back({data, copy, size});
  }
  metrics_.bytes_copied += size;
  return piece;
}

void BulkLine::chain_atomic(Job& job) {
  const AtomicRequest& request = job.request;
  const std::uint64_t offset = job.atomic->offset;
  const Door& door = *job.target->door(rail_, offset);
  Card& card = pair().queue().card();
  job.buffers.push_back(buffers_.take(card));
  const ibv_sge result = job.buffers.back().piece(card, 0, sizeof request.operand);
  const bool is_add = request.kind == AtomicKind::add;
  pair().add(is_add ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP).wr.atomic = {
      door.base + offset, is_add ? request.operand : request.expected, is_add ? 0 : request.operand, door.key};
  pair().add_piece(result);
  last_job_ = nullptr;
  job.rest = {};
}

void BulkLine::ring() {
  QueuePair& mine = pair();
  // Jobs that have added nothing still need a completion to wait for.
  if (flush_at_ || (mine.chained() == 0 && !chained_.empty())) {
    const Card& card = mine.queue().card();
    const Place place = flush_at_.value_or(flush_word());
    mine.add(IBV_WR_RDMA_READ).wr.rdma = {place.address, place.key};
    mine.add_piece(card.flush_word().piece(card.flush_data(), 1));
  }
  for (Job& job : chained_) job.done_at = mine.ticket();
  posted_.splice(posted_.end(), chained_);
  mine.ring(true);
  chain_bytes_ = 0;
  flush_at_.reset();
  last_job_ = nullptr;
}

// Completing.

void BulkLine::on_completed() {
  note_completion();
  if (!queued_.empty()) flush_soon();
  while (!posted_.empty() && pair().has_done(posted_.front().done_at)) {
    Job& job = posted_.front();
    const bool is_done = job.status == ChunkStatus::done;
    complete(job, job.status, is_done ? LaneAtomic::Outcome::applied : LaneAtomic::Outcome::declined);
  }
}

void BulkLine::complete(Job& job, ChunkStatus status, LaneAtomic::Outcome outcome) {
  std::uint64_t before = 0;
  if (job.atomic != nullptr && outcome == LaneAtomic::Outcome::applied)
    std::memcpy(&before, job.buffers.front().data, sizeof before);
  if (status == ChunkStatus::done) {
    for (const Landing& landing : job.landings) std::memcpy(landing.to, landing.from, landing.size);
  }
  Chunk* chunk = job.chunk;
  LaneAtomic* atomic = job.atomic;
  const Ref<const Descriptor> target = std::move(job.target);
  delete &job;  // Its registrations end before the buffer goes back to its owner.
  if (detour_) sink_.on_detour(std::exchange(detour_, {}).message());
  if (atomic == nullptr) return sink_.on_moved(*chunk, *target, status);
  const bool may_go_again = status == ChunkStatus::path_lost && outcome == LaneAtomic::Outcome::declined;
  sink_.on_atomic(*atomic, may_go_again ? std::nullopt : std::optional{outcome}, before);
}

bool BulkLine::abandon(Chunk& chunk) {
  Job& job = *reinterpret_cast<Job*>(chunk.lane_mark);
  BulkLine& line = job.line;
  if (job.rest.bytes != 0) job.status = ChunkStatus::dropped;
  job.rest = {};
  const bool is_free = !job.has_begun || job.is_released;
  if (!is_free && !line.patience_.is_set()) line.loop_.set(line.patience_, patience);
  return is_free;
}

void BulkLine::check_abandoned() {
  pair().queue().drain();  // The worker may not have been driven for a while.
  const auto is_stuck = [](const Job& job) { return job.has_begun && job.chunk != nullptr && job.chunk->is_abandoned; };
  if (std::ranges::none_of(posted_, is_stuck) && std::ranges::none_of(queued_, is_stuck)) return;
  pair().fail({"it was reset, to take back the buffer of an operation that had been given up", false});
  on_fault();
}

bool BulkLine::give_back(bool is_shut_at_peer, ChunkStatus status) {
  posted_.splice(posted_.end(), queued_);
  const std::optional<QueuePair::Culprit>& culprit = pair().culprit();
  const auto is_before_culprit = [&](std::uint32_t ticket) {
    return !culprit || static_cast<std::int32_t>(ticket - culprit->ticket) < 0;
  };
  List<Job> free;
  for (auto at = posted_.begin(); at != posted_.end();) {
    Job& job = *at++;
    const bool is_read = job.chunk != nullptr && job.chunk->direction == Direction::read;
    if (job.has_begun && !is_read && !is_shut_at_peer) continue;
    job.unlink();
    free.push_back(job);
  }
  while (Job* job = pop_front(free)) {
    const bool may_be_applied = job->has_begun && is_before_culprit(job->last);
    const bool is_culprit = job->has_begun && !may_be_applied && is_before_culprit(job->before);
    const bool is_door_shut = is_culprit && culprit->status == IBV_WC_REM_ACCESS_ERR;
    if (is_door_shut) sink_.on_shut_door(*job->target);
    if (is_culprit && !is_door_shut)
      detour_ = make_error(Errc::unreachable, "a card failed on this memory: ", ibv_wc_status_str(culprit->status));
    complete(*job, is_culprit && !is_door_shut ? ChunkStatus::unusable : status,
             may_be_applied ? LaneAtomic::Outcome::in_doubt : LaneAtomic::Outcome::declined);
  }
  for (Job& job : posted_) {
    job.registrations.clear();
    if (job.chunk != nullptr && !std::exchange(job.is_released, true) && job.chunk->is_abandoned)
      sink_.on_released(*job.chunk);
  }
  return posted_.empty();
}

}  // namespace weft::detail::verbs
