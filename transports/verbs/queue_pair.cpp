// A queue pair's requests, completions and end.
#include "transports/verbs/queue_pair.hpp"

#include <arpa/inet.h>

#include <bit>

#include "engine/memory/race_hints.hpp"
#include "engine/support/assert.hpp"
#include "engine/support/text.hpp"
#include "transports/verbs/posting.hpp"

namespace weft::detail::verbs {
namespace {

/// ThreadSanitizer cannot see a card order two threads, so posts and completions name this in its place.
constexpr char through_a_card = 0;

using namespace std::chrono_literals;

/// Each place in a queue takes 256 bytes or more. So only a worker's first paths are deep: a few peers need that to
/// fill a card with small pages, and many do it together.
constexpr unsigned deep_queue = 256, shallow_queue = 32, most_deep_paths = 64;
constexpr unsigned most_unsignalled = 16;
/// A gate's receives have no buffers. It gets no more than a shallow queue has chains.
constexpr unsigned gate_receives = 32;
/// A shared queue starts a peer with few receives and adds more. A pair's own queue has them all from the start.
constexpr unsigned first_shared_credits = 16, own_credits = 32;
/// Sends that only return credits need none themselves. Two can be on their way, and one more for each doubling.
constexpr unsigned credit_sends = 2;
constexpr unsigned first_shared_receives =
    first_shared_credits + credit_sends + std::countr_zero(QueuePair::most_credits / first_shared_credits);
/// Not every card says when it has let go of the shared receive queue.
constexpr auto longest_receive_drain = 100ms;
constexpr auto longest_send_drain = 1s;
/// From the answer to a small packet until a full one that followed it counts as lost. A mistake costs a little speed.
constexpr auto shortest_proof_wait = 250ms;

bool is_requests_own_fault(ibv_wc_status status) {
  return status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_INV_REQ_ERR || status == IBV_WC_REM_OP_ERR ||
         status == IBV_WC_LOC_PROT_ERR || status == IBV_WC_LOC_LEN_ERR;
}

}  // namespace

QueuePair::QueuePair(const Setup& setup)
    : loop_(setup.resources.loop),
      client_(&setup.client),
      id_(setup.id),
      on_change_(setup.on_change),
      path_(setup.path) {
  const bool takes_packets = id_.index == 0;
  Card& card = *setup.card;
  const ibv_device_attr& limits = card.limits();
  const auto longest = static_cast<unsigned>(std::min(limits.max_qp_wr, limits.max_cqe / 3));
  if (longest < 2 * credit_sends) throw_device_error(card.context(), "hold enough requests", ENOSPC);
  depth_ = std::min(takes_packets || setup.resources.paths >= most_deep_paths ? shallow_queue : deep_queue, longest);
  const unsigned receives = takes_packets ? std::min(own_credits + credit_sends, longest)
                                          : std::min({gate_receives, longest, std::max(depth_ / 2, 2U)});
  queue_ = &setup.resources.queue_on(setup.card, depth_ + receives);
  max_pieces_ = std::clamp<int>(std::min(limits.max_sge, limits.max_sge_rd), 1, CompletionQueue::max_pieces);

  ibv_qp_init_attr attributes{};
  attributes.qp_context = &async_state_;
  attributes.send_cq = attributes.recv_cq = queue_->get();
  attributes.srq = takes_packets ? queue_->shared_receives().get() : nullptr;
  const unsigned own_receives = attributes.srq == nullptr ? receives : 0;
  attributes.cap = {depth_, takes_packets ? own_receives : 0, max_pieces_, 1, 0};
  pair_ = create_qp(card.domain(), attributes, wr_operations(limits));
  // It would read past the end of some other drivers' queue pairs.
  if (wr_operations(limits) != 0) wr_pair_ = ibv_qp_to_qp_ex(pair_.get());
  max_inline_ = attributes.cap.max_inline_data;
  if (!takes_packets) gate_.emplace(card.windows(), &async_state_, queue_->get(), receives);

  const unsigned credits = attributes.srq != nullptr ? first_shared_credits
                           : takes_packets           ? receives - credit_sends
                                                     : receives;
  if (attributes.srq != nullptr) {
    queue_->shared_receives().reserve(first_shared_receives);
    shared_receives_ = first_shared_receives;
  }
  address_ = {
      .number = pair_->qp_num,
      .first_psn = random_value<std::uint32_t>() & 0xff'ffffU,
      .flow_label = setup.flow_label,
      .max_message = path_.max_message,
      .mtu = setup.mtu_limit,
      .proof_key = card.proof_page().region->rkey,
      .ece = ece_of(pair_.get()),
      .flush_address = card.flush_source(pair_->qp_num).addr,
      .flush_key = card.flush_source(pair_->qp_num).lkey,
      .credits = static_cast<std::uint16_t>(credits),
      .max_reads = static_cast<std::uint8_t>(std::min({limits.max_qp_rd_atom, limits.max_qp_init_rd_atom, 128})),
      .needs_global_route = static_cast<std::uint8_t>(path_.needs_global_route),
      .gate = gate_ ? gate_->get()->qp_num : 0,
      .has_atomics = card.has_atomics() ? 1U : 0U};
  booked_ = depth_ + own_receives;
  serial_ = queue_->add(*this, booked_);
}

QueuePair::~QueuePair() {
  pair_.reset();
  queue_->remove(*this, booked_);
  queue_->shared_receives().release(shared_receives_);
  queue_->buffers().give_back(own_receives_);
}

void QueuePair::connect(const QpAddress& theirs) {
  WEFT_ASSERT(state_ == State::created || state_ == State::failed);
  if (std::min(address_.max_message, theirs.max_message) < max_packet ||
      std::min(address_.max_reads, theirs.max_reads) == 0) {
    make_error(Errc::unreachable, "one side's card has no RDMA reads, or no messages of ", max_packet, " bytes")
        .raise();
  }
  peer_ = theirs;
  if (gate_) {
    const unsigned atomics = queue_->card().has_atomics() ? IBV_ACCESS_REMOTE_ATOMIC : 0;
    connect_qp(gate_->get(), path_, address_, peer_, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomics);
    peer_.number = peer_.gate;
  }
  const unsigned for_proofs = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
  address_.ece = connect_qp(pair_.get(), path_, address_, peer_, gate_ ? 0 : for_proofs);
  if (state_ == State::created) state_ = State::connected;
  // The other side sends nothing before it has heard that this side is connected.
  for (unsigned count = booked_ - depth_; count != 0; --count) {
    if (gate_) {
      await_mark();
      continue;
    }
    own_receives_.push_back(queue_->buffers().take(queue_->card()));
    post_buffer(pair_.get(), ibv_post_recv, queue_->card(), own_receives_.back(), RequestKind::own_receive);
  }
}

bool QueuePair::add_receives(unsigned count) {
  if (shared_receives_ == 0 || !attempt([&] { queue_->shared_receives().reserve(count); })) return false;
  shared_receives_ += count;
  return true;
}

ibv_send_wr& QueuePair::add(ibv_wr_opcode opcode) noexcept {
  ibv_send_wr& request = queue_->requests[chained_];
  if (chained_ != 0) last().next = &request;
  request.sg_list = queue_->pieces[chained_++].data();
  request.wr_id = (std::uint64_t{sequence()} << 32U) | (serial_ << 2U) | static_cast<unsigned>(RequestKind::send);
  request.next = nullptr;
  request.num_sge = 0;
  request.opcode = opcode;
  request.send_flags = 0;
  return request;
}

void QueuePair::add_inline(const std::byte* data, std::size_t size) noexcept {
  add_piece({reinterpret_cast<std::uintptr_t>(data), static_cast<std::uint32_t>(size), 0});
  last().send_flags |= IBV_SEND_INLINE;
  ++client_->metrics.inline_requests;
}

void QueuePair::post_chain(bool is_signalled) {
  if (chained_ == 0) return;
  if (is_signalled || sequence() - signalled_ >= std::min(most_unsignalled, depth_ / 2)) {
    last().send_flags |= IBV_SEND_SIGNALED;
    signalled_ = sequence();
  }
  hint_release(&through_a_card);
  ibv_send_wr* refused = nullptr;
  const int error = wr_pair_ != nullptr ? post_by_wr_calls(wr_pair_, queue_->requests.data())
                                        : ibv_post_send(pair_.get(), queue_->requests.data(), &refused);
  client_->metrics.work_requests += chained_;
  ++client_->metrics.doorbells;
  posted_ += std::exchange(chained_, 0);
  queue_->expect();
  if (error != 0) fail({concat("the card refused a request: ", system_message(error))});
}

void QueuePair::probe() {
  if (room() == 0) return;  // A full queue has a completion on its way already.
  add(IBV_WR_RDMA_WRITE).wr.rdma = {peer_.flush_address, 0};
  post_chain(true);
}

void QueuePair::prove() {
  WEFT_ASSERT(posted_ == 0);
  if (room() < proof_requests) return;  // It has failed.
  add(IBV_WR_RDMA_WRITE).wr.rdma = {0, peer_.proof_key};
  last().send_flags = IBV_SEND_SIGNALED;
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
    add(opcode).wr.rdma = {0, peer_.proof_key};
    add_piece({0, 128U << mtu(), queue_->card().proof_page().region->lkey});
  }
  is_proving_ = true;
  post_chain(true);
}

void QueuePair::advance_proof() {
  if (has_done(proof_requests)) {
    is_proving_ = false;
    proof_timer_.cancel();
    on_change_();
  } else if (mtu() > IBV_MTU_256) {
    loop_.set(proof_timer_, std::max<Clock::duration>(shortest_proof_wait, path_.timeout / 20));
  }
}

void QueuePair::on_proof_late() {
  queue_->drain();  // The worker may not have been driven for a while.
  if (is_proving_) fail_for_mtu();
}

void QueuePair::fail_for_mtu() {
  fail({concat("packets of ", 128U << mtu(), " bytes vanish on the way"), false, static_cast<std::uint8_t>(mtu() - 1)});
}

void QueuePair::on_send(const ibv_wc& completion) {
  if (static_cast<std::uint32_t>(completion.wr_id) >> 2U != serial_ || client_ == nullptr) return;
  ++client_->metrics.completions;
  completed_ = static_cast<std::uint32_t>(completion.wr_id >> 32U);
  if (completion.status == IBV_WC_SUCCESS) {
    hint_acquire(&through_a_card);
    if (std::exchange(succeeded_, completed_) == 0) on_change_();
    if (is_proving_) advance_proof();
    return on_completed();
  }
  const bool is_own = is_requests_own_fault(completion.status);
  if (is_own && !failed_request_) failed_request_ = {completed_, completion.status};
  if (completion.status == IBV_WC_RETRY_EXC_ERR && proof_timer_.is_set()) {
    fail_for_mtu();
  } else if (completion.status == IBV_WC_RETRY_EXC_ERR) {
    fail({concat("no answer from ", path_.remote.name.text(), " within WEFT_PATH_TIMEOUT")});
  } else {
    // A flush means that the pair was put in error, as happens when the peer has used a bad key.
    fail({ibv_wc_status_str(completion.status), !is_own && completion.status != IBV_WC_WR_FLUSH_ERR});
  }
  on_change_();  // The manager may be waiting for the last flushed request.
}

void QueuePair::deliver(const ibv_wc& completion, const Buffer& buffer) {
  if (client_ == nullptr) return;
  if (completion.status != IBV_WC_SUCCESS)
    return fail({ibv_wc_status_str(completion.status), completion.status != IBV_WC_WR_FLUSH_ERR});
  hint_acquire(&through_a_card);
  if (completion.opcode == IBV_WC_RECV && completion.byte_len != 0)
    client_->sink->on_frame({buffer.data, std::min<std::size_t>(completion.byte_len, max_packet)});
}

void QueuePair::post_again(Buffer& buffer) {
  if (has_failed()) return queue_->buffers().give_back(buffer);
  const Result<void> posted =
      attempt([&] { post_buffer(pair_.get(), ibv_post_recv, queue_->card(), buffer, RequestKind::own_receive); });
  if (!posted) fail({posted.message()});
}

void QueuePair::await_mark() {
  ibv_recv_wr request{(serial_ << 2U) | static_cast<unsigned>(RequestKind::gate_receive), nullptr, nullptr, 0};
  ibv_recv_wr* refused = nullptr;
  if (const int error = ibv_post_recv(gate_->get(), &request, &refused))
    fail({concat("the card refused a receive: ", system_message(error))});
}

void QueuePair::on_gate_receive(const ibv_wc& completion) {
  // Once it has failed, the peer may post its chunks again, and so none of them may count any more.
  if (completion.wr_id >> 2U != serial_ || completion.status != IBV_WC_SUCCESS || has_failed()) return;
  hint_acquire(&through_a_card);
  await_mark();
  if (completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM) on_mark(ntohl(completion.imm_data));
}

void QueuePair::fail(Fault fault) {
  if (has_failed()) return;
  state_ = State::failed;
  fault_ = std::move(fault);
  if (client_ != nullptr) on_change_();
}

void QueuePair::check_async_events() {
  if (async_state_.has_failed) fail({"the card refused a request of the peer's", false});
}

void QueuePair::stop() {
  if (std::exchange(state_, State::stopped) == State::stopped) return;
  stop_qp(pair_.get());
  if (gate_) stop_qp(gate_->get());
  stopped_at_ = Clock::now();
  queue_->expect();
}

bool QueuePair::is_drained() const noexcept {
  WEFT_ASSERT(state_ == State::stopped);
  const Clock::duration waited = Clock::now() - stopped_at_;
  if (id_.index == 0) return async_state_.is_drained || waited > longest_receive_drain;
  // Every chain of a pair without packets ends in a signalled request.
  return completed_ == posted_ || waited > longest_send_drain;
}

}  // namespace weft::detail::verbs
