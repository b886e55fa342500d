// Building chains of RDMA requests, and completing the jobs behind them.
#include "transports/verbs/bulk_qp.hpp"

#include <arpa/inet.h>

#include "engine/support/assert.hpp"
#include "engine/support/text.hpp"

namespace weft::detail::verbs {
namespace {

/// A chain ends with the job that takes it past this, so that completions come often enough to keep the path full.
constexpr std::uint64_t enough_for_a_chain = 64 * kib;
constexpr std::uint64_t bounce_size = 16 * kib;
/// Twice what a link of 400 Gb/s holds in a round trip, and few enough to stay in the cache.
constexpr unsigned most_buffers = 32;
/// Copying a bare buffer costs about 0.1 ns a byte. Paging it in for the card takes a system call for each chunk.
constexpr std::uint64_t worth_paging_in = 256 * kib;
/// How long an abandoned chunk may keep its buffer before the path is reset.
constexpr std::chrono::milliseconds abandon_timeout{100};
/// The bits of a mark above its tally name the GPU to flush, as `RkeyReply` does.
constexpr unsigned mark_gpu_shift = std::bit_width(Chunk::max_tally);

}  // namespace

BulkQp::~BulkQp() {
  stop();
  --worker_paths_;
  for (List<Job>* jobs : {&parked_, &queued_, &in_flight_}) jobs->clear_and_dispose(std::default_delete<Job>{});
}

void BulkQp::submit(Chunk& chunk, const RemoteMemory& target) {
  auto* job = new Job{*this, target};
  job->chunk = &chunk;
  job->rest = chunk.range;
  chunk.lane_mark = reinterpret_cast<std::uintptr_t>(job);
  (try_prepare(*job) ? queued_ : parked_).push_back(*job);
}

void BulkQp::submit(LaneAtomic& atomic, const RemoteMemory& target) {
  auto* job = new Job{*this, target};
  job->atomic = &atomic;
  job->rest = {nullptr, 0, sizeof atomic.request.operand, 1};
  queued_.push_back(*job);
}

// Reaching local memory.

/// False if the job has to wait for a registration.
bool BulkQp::try_prepare(Job& job) {
  job.state = Job::State::parked;
  const Chunk& chunk = *job.chunk;
  const auto park = [&] {
    registrations_.await();
    return false;
  };
  try {
    if (chunk.location.is_gpu()) {
      GpuFlush& gpu = registrar_.gpu_flush(queue().card(), path(), chunk.location.device);
      if (!registrar_.is_done(gpu)) return park();
      if (gpu.failure()) gpu.failure().raise();
      if (chunk.direction == Direction::read) {
        if (const Error obstacle = gpu.obstacle(path())) obstacle.raise();
        job.gpu_flush = &gpu;
      }
    }
    find_stretches(job);
    for (const Stretch& each : job.stretches) {
      if (each.range && !registrar_.is_done(*each.range)) return park();
    }
  } catch (const Exception& failure) {
    refuse(job, failure.error());
  }
  job.state = Job::State::queued;
  return true;
}

void BulkQp::find_stretches(Job& job) {
  const Chunk& chunk = *job.chunk;
  Card& card = queue().card();
  const bool is_read = chunk.direction == Direction::read;
  const std::uint64_t inlined = is_read || chunk.location.is_gpu() ? 0 : max_inline_;
  // A job that has waited keeps what it has found, but for an allocation that has proved too large.
  const auto is_lost = [](const Stretch& each) { return each.range && each.range->is_done() && each.range->failure(); };
  if (chunk.location.is_gpu() && std::ranges::any_of(job.stretches, is_lost)) job.stretches.clear();
  if (!job.stretches.empty()) return;
  const Segment* whole = chunk.range.first;
  const RegionState* region = nullptr;
  chunk.range.for_each([&](const Segment& segment) {
    const Segment* const at = whole++;
    if (segment.size <= inlined) return;
    if (region != nullptr &&
        fits(static_cast<std::uint64_t>(segment.local - region->data()), segment.size, region->size()))
      return;
    region = chunk.region_holding(segment.local, segment.size);
    if (region != nullptr && is_read && !region->is_writable()) region = nullptr;
    if (region != nullptr) {
      job.stretches.push_back({at, registrar_.of(*region, card, client_->metrics), nullptr});
    } else if (chunk.location.is_gpu()) {
      make_error(Errc::unreachable, "the list's regions of GPU memory overlap").raise();
    } else {
      const Registration* paged =
          at->size >= worth_paging_in ? card.page_in(segment.local, segment.size, is_read) : nullptr;
      if (paged != nullptr || job.stretches.empty() || !job.stretches.back().is_copied())
        job.stretches.push_back({at, {}, paged});
    }
  });
}

void BulkQp::refuse(Job& job, const Error& cause) {
  fallback_cause_ = cause;
  job.status = ChunkStatus::unusable;
  job.rest = {};
}

void BulkQp::unpark() {
  if (has_failed()) return;
  for (auto at = parked_.begin(); at != parked_.end();) {
    const auto job = at++;
    if (try_prepare(*job)) queued_.splice(queued_.end(), parked_, job);
  }
  flush();
}

// Chaining.

/// A nearly full queue would cut a list into many short chains, so a job waits for room for a long one.
bool BulkQp::has_room_for(const Job& job) const noexcept {
  const unsigned long_chain = std::min(depth_ / 2, CompletionQueue::max_chain - 2);
  return buffers_held_ < most_buffers &&
         room() >= std::clamp<std::size_t>(job.rest.count, 1, long_chain) + flush_requests(job);
}

void BulkQp::flush() {
  while (!queued_.empty()) {
    Job& job = queued_.front();
    // A flush covers only the writes that share its route over PCIe, so writes to a GPU get a chain of their own.
    if (job.target->gpu != gpu_ || !has_room_for(job)) end_chain();
    gpu_ = job.target->gpu;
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
    while (job.rest.bytes != 0 && room() > flush_requests(job) && buffers_held_ < most_buffers)
      job.atomic != nullptr ? chain_atomic(job) : chain_piece(job);
  } catch (const Exception& failure) {
    refuse(job, failure.error());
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
  const RkeyRange* gpu_word = gpu_ != 0 ? job.target->gpu_word(id().rail) : nullptr;
  if (range == nullptr || (gpu_ != 0 && gpu_word == nullptr))
    make_error(Errc::unreachable, "at the peer, ", job.target->why_unreachable.message()).raise();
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
  has_writes_ |= is_write;
  if (gpu_word != nullptr) gpu_word_ = {gpu_word->base, gpu_word->key};

  rest.bytes -= size;
  rest.skip += size;
  if (rest.skip == segment.size) rest = {rest.first + 1, 0, rest.bytes, rest.count - 1};
  if (rest.bytes == 0 && is_write && job.chunk->tally != 0) add_mark(job);
}

void BulkQp::add_mark(Job& job) {
  const std::uint32_t gpu = job.target->gpu;
  if (marks_posted_ - marks_taken_ >= peer_.credits || gpu > UINT32_MAX >> mark_gpu_shift) return;
  last().opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
  last().imm_data = htonl(job.chunk->tally | gpu << mark_gpu_shift);
  job.mark = ++marks_posted_;
}

/// Gives the card those local bytes, or the first of them: in place, or as a copy.
ibv_sge BulkQp::local_sge(Job& job, std::byte* data, std::uint64_t size) {
  while (job.stretch + 1 < job.stretches.size() && job.stretches[job.stretch + 1].first <= job.rest.first)
    ++job.stretch;
  if (const Registration* paged = job.stretches[job.stretch].on_demand) return paged->piece(data, size);
  if (const RegisteredRange* range = job.stretches[job.stretch].range.get()) {
    if (!range->failure()) {
      const Registration& part = range->find(data, size);
      return part.piece(data, size);
    }
    if (job.chunk->location.is_gpu()) range->failure().raise();
    fallback_cause_ = range->failure();
  }
  return bounce(job, data, std::min(size, bounce_size));
}

ibv_sge BulkQp::bounce(Job& job, std::byte* data, std::uint64_t size) {
  Card& card = queue().card();
  if (job.buffers.empty() || job.buffers.back().used + size > bounce_size) add_buffer(job);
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

void BulkQp::add_buffer(Job& job) {
  job.buffers.push_back(queue().buffers().take(queue().card()));
  ++buffers_held_;
}

void BulkQp::drop_buffers(Job& job) noexcept {
  buffers_held_ -= static_cast<unsigned>(job.buffers.size());
  queue().buffers().give_back(job.buffers);
}

/// The card has done all that the job has posted so far.
void BulkQp::finish_copies(Job& job) noexcept {
  for (const BounceCopy& copy : job.bounce_copies) std::memcpy(copy.to, copy.from, copy.size);
  job.bounce_copies.clear();
  drop_buffers(job);
}

void BulkQp::chain_atomic(Job& job) {
  const AtomicRequest& request = job.atomic->request;
  const std::uint64_t offset = job.atomic->offset;
  const RkeyRange& range = *job.target->range(id(), offset);
  Card& card = queue().card();
  add_buffer(job);
  const ibv_sge result = job.buffers.back().piece(card, 0, sizeof request.operand);
  const bool is_add = request.kind == AtomicKind::add;
  add(is_add ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP).wr.atomic = {
      range.base + offset, is_add ? request.operand : request.expected, is_add ? 0 : request.operand, range.key};
  add_piece(result);
  last_job_ = nullptr;
  job.rest = {};
}

void BulkQp::add_flush() {
  ibv_sge landing = queue().card().flush_landing();
  if (has_writes_ && flushes_by_write(gpu_)) {
    const RemoteAddress word = gpu_ != 0 ? gpu_word_ : RemoteAddress{0, peer_.proof_key};
    static constexpr std::byte any{};
    add(IBV_WR_RDMA_WRITE).wr.rdma = {word.address, word.key};
    max_inline_ != 0 ? add_inline(&any, sizeof any) : add_piece(landing);
    add(IBV_WR_RDMA_READ).wr.rdma = {word.address, word.key};
  } else if (has_writes_ && peer_.has_atomics != 0) {
    add(IBV_WR_ATOMIC_FETCH_AND_ADD).wr.atomic = {peer_.flush_address, 0, 0, peer_.flush_key};
    landing.length = sizeof(std::uint64_t);
  } else {
    add(IBV_WR_RDMA_READ).wr.rdma = {peer_.flush_address, peer_.flush_key};
  }
  add_piece(landing);
}

void BulkQp::end_chain() {
  // Jobs that have added nothing still need a completion to wait for.
  if (has_writes_ || (chained_ == 0 && !in_chain_.empty())) add_flush();
  for (Job& job : in_chain_) job.done_at = sequence();
  in_flight_.splice(in_flight_.end(), in_chain_);
  post_chain(true);
  chain_bytes_ = 0;
  has_writes_ = false;
  last_job_ = nullptr;
}

// Completing.

void BulkQp::on_mark(std::uint32_t immediate) {
  if (++marks_heard_ % (address().credits / 2U) == 0)
    client_->tell_peer(ControlType::marks_taken, {id(), marks_heard_}, true);
  if (static_cast<std::int32_t>(marks_heard_ - marks_stale_) <= 0) return;
  // A mark that is left out only delays the signal.
  if (const unsigned gpu = immediate >> mark_gpu_shift; gpu != 0) {
    GpuFlush* written = registrar_.find_gpu_flush(&queue().card(), gpu - 1);
    if (written == nullptr || written->flush(path())) return;
  }
  client_->sink->on_landed(immediate & Chunk::max_tally, 1);
}

bool BulkQp::has_port_changed() {
  Card& card = queue().card();
  card.read_events();
  return card.is_dead() || card.port_events() != port_events_;
}

void BulkQp::on_completed() {
  if (!queued_.empty()) {
    if (Job& next = queued_.front(); next.state == Job::State::begun && has_done(next.last)) finish_copies(next);
    flush_soon();
  }
  const GpuFlush* flushed = nullptr;
  while (!in_flight_.empty() && has_done(in_flight_.front().done_at)) {
    Job& job = in_flight_.front();
    if (job.gpu_flush != nullptr && job.gpu_flush != flushed) {
      const Error failure = job.gpu_flush->flush(path());
      // Then the memory is not at fault, and `give_back` has the read move again on another queue pair.
      if (failure && has_port_changed()) return fail({failure.message(), false});
      if (failure && job.status == ChunkStatus::done) refuse(job, failure);
      if (!failure) flushed = job.gpu_flush;
    }
    // This goes ahead of the end of the tally. Only a long put sends it by itself, so that it does not pile up.
    if (job.mark) client_->tell_peer(ControlType::marks_done, {id(), *job.mark}, *job.mark % 256 == 0);
    const bool is_done = job.status == ChunkStatus::done;
    complete(job, job.status, is_done ? LaneAtomic::Outcome::applied : LaneAtomic::Outcome::declined);
  }
}

void BulkQp::complete(Job& job, ChunkStatus status, LaneAtomic::Outcome outcome) {
  std::uint64_t before = 0;
  if (job.atomic != nullptr && outcome == LaneAtomic::Outcome::applied)
    std::memcpy(&before, job.buffers.front().data, sizeof before);
  if (status == ChunkStatus::done) finish_copies(job);
  Chunk* chunk = job.chunk;
  LaneAtomic* atomic = job.atomic;
  const Ref<const RemoteMemory> target = std::move(job.target);
  delete &job;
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
  if (is_free) job.stretches.clear();
  if (job.state == Job::State::parked) {
    job.state = Job::State::queued;
    job.unlink();
    qp.queued_.push_back(job);
    qp.flush_soon();
  }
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
  for (Job& job : parked_) job.state = Job::State::queued;
  in_flight_.splice(in_flight_.end(), queued_);
  in_flight_.splice(in_flight_.end(), parked_);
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
    job.stretches.clear();
    WEFT_ASSERT(job.has_begun());
    const bool is_new = std::exchange(job.state, Job::State::released) == Job::State::begun;
    if (is_new && job.chunk != nullptr && job.chunk->is_abandoned) client_->sink->on_released(*job.chunk);
  }
  return in_flight_.empty();
}

}  // namespace weft::detail::verbs
