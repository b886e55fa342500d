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

}  // namespace

BulkQp::~BulkQp() {
  stop();
  for (List<Job>* jobs : {&queued_, &in_flight_}) jobs->clear_and_dispose(std::default_delete<Job>{});
}

void BulkQp::submit(Chunk& chunk, const RemoteMemory& target) {
  auto* job = new Job{*this, target};
  job->chunk = &chunk;
  job->rest = chunk.range;
  chunk.lane_mark = reinterpret_cast<std::uintptr_t>(job);
  queued_.push_back(*job);
}

void BulkQp::submit(LaneAtomic& atomic, const RemoteMemory& target) {
  auto* job = new Job{*this, target};
  job->atomic = &atomic;
  job->rest = {nullptr, 0, sizeof atomic.request.operand, 1};
  queued_.push_back(*job);
}

// Chaining.

/// A nearly full queue would cut a list into many short chains, so a job waits for room for a long one.
bool BulkQp::has_room_for(const Job& job) const noexcept {
  const unsigned long_chain = std::min(depth_ / 2, CompletionQueue::max_chain - 2);
  return room() > std::clamp<std::size_t>(job.rest.count, 1, long_chain);
}

void BulkQp::flush() {
  while (!queued_.empty()) {
    Job& job = queued_.front();
    // A read flushes only the writes that share its route over PCIe, so writes to a GPU get a chain of their own.
    const RemoteMemory* gpu_target = job.target->is_gpu != 0 ? job.target.get() : nullptr;
    if (std::exchange(gpu_target_, gpu_target) != gpu_target || !has_room_for(job)) end_chain();
    if (!has_room_for(job)) return;
    chain(job);
    if (job.rest.bytes == 0) in_chain_.push_back(*pop_front(queued_));
    if (job.rest.bytes != 0 || chain_bytes_ >= enough_for_a_chain) end_chain();
  }
  end_chain();
}

void BulkQp::chain(Job& job) {
  WEFT_ASSERT(job.state != Job::State::released);
  if (!job.has_begun()) job.before = sequence();
  try {
    // The last place is for the read that ends the chain.
    while (job.rest.bytes != 0 && room() > 1) job.atomic != nullptr ? chain_atomic(job) : chain_piece(job);
  } catch (const Exception& failure) {
    fallback_cause_ = failure.error();
    job.status = ChunkStatus::unusable;
    job.rest = {};
  }
  job.last = sequence();
  if (job.last != job.before) job.state = Job::State::begun;
}

void BulkQp::chain_piece(Job& job) {
  SegmentRange& rest = job.rest;
  const Segment& segment = *rest.first;
  const std::uint64_t offset = segment.offset + rest.skip;
  std::byte* data = segment.local + rest.skip;
  const RkeyRange* range = job.target->range(id(), offset);
  if (range == nullptr) make_error(Errc::unreachable, "at the peer, ", job.target->why_unreachable.message()).raise();
  std::uint64_t size = std::min({segment.size - rest.skip, rest.bytes, range->end - offset, max_message()});

  const bool is_write = job.chunk->direction == Direction::write;
  const bool is_inline = is_write && size <= max_inline_ && !job.chunk->location.is_gpu();
  const ibv_sge piece = is_inline ? ibv_sge{} : local_sge(job, data, size);
  if (!is_inline) size = piece.length;
  // A request may gather several local pieces, as long as they are contiguous at the target.
  const bool follows_last = last_job_ == &job && !is_inline && last().wr.rdma.rkey == range->key &&
                            last().wr.rdma.remote_addr + last_size_ == range->base + offset &&
                            static_cast<unsigned>(last().num_sge) < max_pieces_ && last_size_ + size <= max_message();
  if (!follows_last) {
    add(is_write ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ).wr.rdma = {range->base + offset, range->key};
    last_size_ = 0;
  }
  is_inline ? add_inline(data, size) : add_piece(piece);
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
  Card& card = queue().card();
  const RegionState* region = chunk.region_holding(data, size);
  if (region != nullptr && (chunk.direction == Direction::write || region->is_writable())) {
    const RegisteredRegion& registered = RegisteredRegion::of(*region, card, client_->metrics);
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
      ++client_->metrics.registrations;
      return job.registrations.back().piece(data, size);
    }
    fallback_cause_ = registered.failure();
  }
  return bounce(job, data, std::min(size, bounce_size));
}

ibv_sge BulkQp::bounce(Job& job, std::byte* data, std::uint64_t size) {
  Card& card = queue().card();
  if (job.buffers.empty() || job.buffers.back().used + size > bounce_size)
    job.buffers.push_back(queue().buffers().take(card));
  Buffer& buffer = job.buffers.back();
  const ibv_sge piece = buffer.piece(card, buffer.used, size);
  std::byte* copy = buffer.data + std::exchange(buffer.used, buffer.used + size);
  if (job.chunk->direction == Direction::write) {
    std::memcpy(copy, data, size);
  } else {
    job.bounce_copies.push_back({data, copy, size});
  }
  client_->metrics.bytes_copied += size;
  return piece;
}

void BulkQp::chain_atomic(Job& job) {
  const AtomicRequest& request = job.atomic->request;
  const std::uint64_t offset = job.atomic->offset;
  const RkeyRange& range = *job.target->range(id(), offset);
  Card& card = queue().card();
  job.buffers.push_back(queue().buffers().take(card));
  const ibv_sge result = job.buffers.back().piece(card, 0, sizeof request.operand);
  const bool is_add = request.kind == AtomicKind::add;
  add(is_add ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP).wr.atomic = {
      range.base + offset, is_add ? request.operand : request.expected, is_add ? 0 : request.operand, range.key};
  add_piece(result);
  last_job_ = nullptr;
  job.rest = {};
}

void BulkQp::end_chain() {
  // Jobs that have added nothing still need a completion to wait for.
  if (flush_at_ || (chained_ == 0 && !in_chain_.empty())) {
    const RemoteAddress place = flush_at_.value_or(flush_word());
    add(IBV_WR_RDMA_READ).wr.rdma = {place.address, place.key};
    add_piece(queue().card().flush_landing());
  }
  for (Job& job : in_chain_) job.done_at = sequence();
  in_flight_.splice(in_flight_.end(), in_chain_);
  post_chain(true);
  chain_bytes_ = 0;
  flush_at_.reset();
  last_job_ = nullptr;
}

// Completing.

void BulkQp::on_completed() {
  if (!queued_.empty()) flush_soon();
  while (!in_flight_.empty() && has_done(in_flight_.front().done_at)) {
    Job& job = in_flight_.front();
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
  if (fallback_cause_)
    client_->sink->on_fallback("RDMA cannot reach some memory in place, so it is copied: " +
                               std::exchange(fallback_cause_, {}).message());
  if (atomic == nullptr) return client_->on_chunk_done(*chunk, *target, status);
  const bool may_go_again = status == ChunkStatus::path_lost && outcome == LaneAtomic::Outcome::declined;
  client_->on_atomic(*atomic, may_go_again ? std::nullopt : std::optional{outcome}, before);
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
  queue().drain();  // The worker may not have been driven for a while.
  const auto is_stuck = [](const Job& job) {
    return job.has_begun() && job.chunk != nullptr && job.chunk->is_abandoned;
  };
  if (std::ranges::none_of(in_flight_, is_stuck) && std::ranges::none_of(queued_, is_stuck)) return;
  fail({"it was reset, to take back the buffer of an operation that had been given up", false});
}

bool BulkQp::give_back(bool is_closed_at_peer, ChunkStatus status) {
  in_flight_.splice(in_flight_.end(), queued_);
  const auto precedes_failure = [&](std::uint32_t request) {
    return !failed_request_ || static_cast<std::int32_t>(request - failed_request_->sequence) < 0;
  };
  List<Job> free;
  for (auto at = in_flight_.begin(); at != in_flight_.end();) {
    Job& job = *at++;
    const bool is_read = job.chunk != nullptr && job.chunk->direction == Direction::read;
    if (job.has_begun() && !is_read && !is_closed_at_peer) continue;
    job.unlink();
    free.push_back(job);
  }
  while (Job* job = pop_front(free)) {
    const bool may_be_applied = job->has_begun() && precedes_failure(job->last);
    const bool is_at_fault = job->has_begun() && !may_be_applied && precedes_failure(job->before);
    const bool is_rkey_refused = is_at_fault && failed_request_->status == IBV_WC_REM_ACCESS_ERR;
    if (is_rkey_refused) client_->on_rkey_refused(*job->target);
    if (is_at_fault && !is_rkey_refused)
      fallback_cause_ =
          make_error(Errc::unreachable, "a card failed on this memory: ", ibv_wc_status_str(failed_request_->status));
    complete(*job, is_at_fault && !is_rkey_refused ? ChunkStatus::unusable : status,
             may_be_applied ? LaneAtomic::Outcome::in_doubt : LaneAtomic::Outcome::declined);
  }
  for (Job& job : in_flight_) {
    job.registrations.clear();
    WEFT_ASSERT(job.has_begun());
    const bool is_new = std::exchange(job.state, Job::State::released) == Job::State::begun;
    if (is_new && job.chunk != nullptr && job.chunk->is_abandoned) client_->sink->on_released(*job.chunk);
  }
  return in_flight_.empty();
}

}  // namespace weft::detail::verbs
