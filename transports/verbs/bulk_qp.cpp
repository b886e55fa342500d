// Building chains of RDMA requests, and completing the jobs behind them.
#include "transports/verbs/bulk_qp.hpp"

#include "engine/support/assert.hpp"
#include "engine/support/text.hpp"
#include "transports/verbs/memory.hpp"

namespace weft::detail::verbs {
namespace {

/// A chain ends with the job that takes it past this, so that completions come often enough to keep the path full.
constexpr std::uint64_t enough_for_a_chain = 64 * kib;
constexpr std::uint64_t bounce_size = 16 * kib;
/// How long an abandoned chunk may keep its buffer before the path is reset.
constexpr std::chrono::milliseconds abandon_timeout{100};

const RegionState* region_of(const Chunk& chunk, const std::byte* data, std::uint64_t size) noexcept {
  const auto after = std::ranges::upper_bound(chunk.regions, data, std::less<>{}, &RegionState::data);
  if (after == chunk.regions.begin()) return nullptr;
  const RegionState* region = std::prev(after)->get();
  const bool may_use = chunk.direction == Direction::write || region->is_writable();
  return may_use && fits(static_cast<std::uint64_t>(data - region->data()), size, region->size()) ? region : nullptr;
}

}  // namespace

BulkQp::~BulkQp() {
  pair().stop();
  for (List<Job>* jobs : {&queued_, &posted_}) jobs->clear_and_dispose(std::default_delete<Job>{});
}

void BulkQp::add(Chunk& chunk, const RemoteMemory& target) {
  auto* job = new Job{*this, target};
  job->chunk = &chunk;
  job->rest = chunk.range;
  chunk.lane_mark = reinterpret_cast<std::uintptr_t>(job);
  queued_.push_back(*job);
}

void BulkQp::add(LaneAtomic& atomic, const AtomicRequest& request, const RemoteMemory& target) {
  auto* job = new Job{*this, target};
  job->atomic = &atomic;
  job->request = request;
  job->rest = {nullptr, 0, sizeof request.operand, 1};
  queued_.push_back(*job);
}

// Chaining.

/// A nearly full queue would cut a list into many short chains, so a job waits for room for a long one.
bool BulkQp::has_room_for(const Job& job) const noexcept {
  const unsigned long_chain = std::min(pair().depth() / 2, CompletionQueue::max_chain - 2);
  return pair().room() > std::clamp<std::size_t>(job.rest.count, 1, long_chain);
}

void BulkQp::flush() {
  while (!queued_.empty()) {
    Job& job = queued_.front();
    // A read flushes only the writes that share its route over PCIe, so writes to a GPU get a chain of their own.
    const RemoteMemory* gpu_target = job.target->is_gpu != 0 ? job.target.get() : nullptr;
    if (std::exchange(gpu_target_, gpu_target) != gpu_target || !has_room_for(job)) post_chain();
    if (!has_room_for(job)) return;
    chain(job);
    if (job.rest.bytes == 0) chained_.push_back(*pop_front(queued_));
    if (job.rest.bytes != 0 || chain_bytes_ >= enough_for_a_chain) post_chain();
  }
  post_chain();
}

void BulkQp::chain(Job& job) {
  WEFT_ASSERT(job.state != Job::State::released);
  if (!job.has_begun()) job.before = pair().sequence();
  try {
    // The last place is for the read that ends the chain.
    while (job.rest.bytes != 0 && pair().room() > 1) job.atomic != nullptr ? chain_atomic(job) : chain_piece(job);
  } catch (const Exception& failure) {
    fallback_cause_ = failure.error();
    job.status = ChunkStatus::unusable;
    job.rest = {};
  }
  job.last = pair().sequence();
  if (job.last != job.before) job.state = Job::State::begun;
}

void BulkQp::chain_piece(Job& job) {
  QueuePair& mine = pair();
  SegmentRange& rest = job.rest;
  const Segment& segment = *rest.first;
  const std::uint64_t offset = segment.offset + rest.skip;
  std::byte* data = segment.local + rest.skip;
  const RkeyRange* range = job.target->range(rail_, offset);
  if (range == nullptr) make_error(Errc::unreachable, "at the peer, ", job.target->why_unreachable.message()).raise();
  std::uint64_t size = std::min({segment.size - rest.skip, rest.bytes, range->end - offset, mine.max_message()});

  const bool is_write = job.chunk->direction == Direction::write;
  const bool is_inline = is_write && size <= mine.max_inline() && !job.chunk->location.is_gpu();
  const ibv_sge piece = is_inline ? ibv_sge{} : local_sge(job, data, size);
  if (!is_inline) size = piece.length;
  // A request may gather several local pieces, as long as they are contiguous at the target.
  const bool follows_last = last_job_ == &job && !is_inline && mine.last().wr.rdma.rkey == range->key &&
                            mine.last().wr.rdma.remote_addr + last_size_ == range->base + offset &&
                            static_cast<unsigned>(mine.last().num_sge) < mine.max_pieces() &&
                            last_size_ + size <= mine.max_message();
  if (!follows_last) {
    mine.add(is_write ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ).wr.rdma = {range->base + offset, range->key};
    last_size_ = 0;
  }
  is_inline ? mine.add_inline(data, size) : mine.add_piece(piece);
  last_job_ = is_inline ? nullptr : &job;
  last_size_ += size;
  chain_bytes_ += size;
  if (is_write) {
    const bool reads_back = gpu_target_ != nullptr && allows(gpu_target_->access, Access::read);
    flush_at_ = reads_back ? RemoteAddress{range->base + offset + size - 1, range->key} : flush_word();
  }

  rest.bytes -= size;
  rest.skip += size;
  if (rest.skip == segment.size) rest = {rest.first + 1, 0, rest.bytes, rest.count - 1};
}

/// Makes those local bytes, or the first of them, reachable for the card: in a region, by a registration, or by a copy.
ibv_sge BulkQp::local_sge(Job& job, std::byte* data, std::uint64_t size) {
  const Chunk& chunk = *job.chunk;
  Card& card = pair().queue().card();
  if (const RegionState* region = region_of(chunk, data, size)) {
    const RegisteredRegion& registered = RegisteredRegion::of(*region, card, metrics_);
    if (!registered.failure()) {
      const Registration& part = registered.find(data, size);
      return part.piece(data, size);
    }
    if (chunk.location.is_gpu()) registered.failure().raise();
    fallback_cause_ = registered.failure();
  } else if (chunk.location.is_gpu()) {
    make_error(Errc::unreachable, "the list's regions of GPU memory overlap").raise();
  } else if (job.rest.first->size >= worth_registering && size > bounce_size) {
    size = std::min(size, card.limits().max_mr_size);
    const unsigned access = relaxed_ordering | (chunk.direction == Direction::read ? IBV_ACCESS_LOCAL_WRITE : 0);
    const Result<void> registered =
        attempt([&] { job.registrations.push_back(card.register_memory(data, size, access)); });
    if (registered) {
      ++metrics_.registrations;
      return job.registrations.back().piece(data, size);
    }
    fallback_cause_ = registered.failure();
  }
  return bounce(job, data, std::min(size, bounce_size));
}

ibv_sge BulkQp::bounce(Job& job, std::byte* data, std::uint64_t size) {
  Card& card = pair().queue().card();
  if (job.buffers.empty() || job.buffers.back().used + size > bounce_size) job.buffers.push_back(buffers_.take(card));
  Buffer& buffer = job.buffers.back();
  const ibv_sge piece = buffer.piece(card, buffer.used, size);
  std::byte* copy = buffer.data + std::exchange(buffer.used, buffer.used + size);
  if (job.chunk->direction == Direction::write) {
    std::memcpy(copy, data, size);
  } else {
    job.bounce_copies.push_back({data, copy, size});
  }
  metrics_.bytes_copied += size;
  return piece;
}

void BulkQp::chain_atomic(Job& job) {
  const AtomicRequest& request = job.request;
  const std::uint64_t offset = job.atomic->offset;
  const RkeyRange& range = *job.target->range(rail_, offset);
  Card& card = pair().queue().card();
  job.buffers.push_back(buffers_.take(card));
  const ibv_sge result = job.buffers.back().piece(card, 0, sizeof request.operand);
  const bool is_add = request.kind == AtomicKind::add;
  pair().add(is_add ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP).wr.atomic = {
      range.base + offset, is_add ? request.operand : request.expected, is_add ? 0 : request.operand, range.key};
  pair().add_piece(result);
  last_job_ = nullptr;
  job.rest = {};
}

void BulkQp::post_chain() {
  QueuePair& mine = pair();
  // Jobs that have added nothing still need a completion to wait for.
  if (flush_at_ || (mine.chained() == 0 && !chained_.empty())) {
    const Card& card = mine.queue().card();
    const RemoteAddress place = flush_at_.value_or(flush_word());
    mine.add(IBV_WR_RDMA_READ).wr.rdma = {place.address, place.key};
    mine.add_piece(card.flush_word().piece(card.flush_data(), 1));
  }
  for (Job& job : chained_) job.done_at = mine.sequence();
  posted_.splice(posted_.end(), chained_);
  mine.post_chain(true);
  chain_bytes_ = 0;
  flush_at_.reset();
  last_job_ = nullptr;
}

// Completing.

void BulkQp::on_completed() {
  note_completion();
  if (!queued_.empty()) flush_soon();
  while (!posted_.empty() && pair().has_done(posted_.front().done_at)) {
    Job& job = posted_.front();
    const bool is_done = job.status == ChunkStatus::done;
    complete(job, job.status, is_done ? LaneAtomic::Outcome::applied : LaneAtomic::Outcome::declined);
  }
}

void BulkQp::complete(Job& job, ChunkStatus status, LaneAtomic::Outcome outcome) {
  std::uint64_t before = 0;
  if (job.atomic != nullptr && outcome == LaneAtomic::Outcome::applied)
    std::memcpy(&before, job.buffers.front().data, sizeof before);
  if (status == ChunkStatus::done) {
    for (const BounceCopy& copy : job.bounce_copies) std::memcpy(copy.to, copy.from, copy.size);
  }
  Chunk* chunk = job.chunk;
  LaneAtomic* atomic = job.atomic;
  const Ref<const RemoteMemory> target = std::move(job.target);
  delete &job;  // Its registrations end before the buffer goes back to its owner.
  if (fallback_cause_) sink_.on_copy_fallback(std::exchange(fallback_cause_, {}).message());
  if (atomic == nullptr) return sink_.on_chunk_done(*chunk, *target, status);
  const bool may_go_again = status == ChunkStatus::path_lost && outcome == LaneAtomic::Outcome::declined;
  sink_.on_atomic(*atomic, may_go_again ? std::nullopt : std::optional{outcome}, before);
}

bool BulkQp::abandon(Chunk& chunk) {
  Job& job = *reinterpret_cast<Job*>(chunk.lane_mark);
  BulkQp& qp = job.qp;
  if (job.rest.bytes != 0) job.status = ChunkStatus::dropped;
  job.rest = {};
  const bool is_free = job.state != Job::State::begun;
  if (!is_free && !qp.abandon_timer_.is_set()) qp.loop_.set(qp.abandon_timer_, abandon_timeout);
  return is_free;
}

void BulkQp::check_abandoned() {
  pair().queue().drain();  // The worker may not have been driven for a while.
  const auto is_stuck = [](const Job& job) {
    return job.has_begun() && job.chunk != nullptr && job.chunk->is_abandoned;
  };
  if (std::ranges::none_of(posted_, is_stuck) && std::ranges::none_of(queued_, is_stuck)) return;
  pair().fail({"it was reset, to take back the buffer of an operation that had been given up", false});
  on_fault();
}

bool BulkQp::give_back(bool is_closed_at_peer, ChunkStatus status) {
  posted_.splice(posted_.end(), queued_);
  const std::optional<QueuePair::FailedRequest>& failed_request = pair().failed_request();
  const auto precedes_failure = [&](std::uint32_t sequence) {
    return !failed_request || static_cast<std::int32_t>(sequence - failed_request->sequence) < 0;
  };
  List<Job> free;
  for (auto at = posted_.begin(); at != posted_.end();) {
    Job& job = *at++;
    const bool is_read = job.chunk != nullptr && job.chunk->direction == Direction::read;
    if (job.has_begun() && !is_read && !is_closed_at_peer) continue;
    job.unlink();
    free.push_back(job);
  }
  while (Job* job = pop_front(free)) {
    const bool may_be_applied = job->has_begun() && precedes_failure(job->last);
    const bool is_at_fault = job->has_begun() && !may_be_applied && precedes_failure(job->before);
    const bool is_rkey_refused = is_at_fault && failed_request->status == IBV_WC_REM_ACCESS_ERR;
    if (is_rkey_refused) sink_.on_rkey_refused(*job->target);
    if (is_at_fault && !is_rkey_refused)
      fallback_cause_ =
          make_error(Errc::unreachable, "a card failed on this memory: ", ibv_wc_status_str(failed_request->status));
    complete(*job, is_at_fault && !is_rkey_refused ? ChunkStatus::unusable : status,
             may_be_applied ? LaneAtomic::Outcome::in_doubt : LaneAtomic::Outcome::declined);
  }
  for (Job& job : posted_) {
    job.registrations.clear();
    WEFT_ASSERT(job.has_begun());
    const bool is_new = std::exchange(job.state, Job::State::released) == Job::State::begun;
    if (is_new && job.chunk != nullptr && job.chunk->is_abandoned) sink_.on_released(*job.chunk);
  }
  return posted_.empty();
}

}  // namespace weft::detail::verbs
