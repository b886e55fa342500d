// Reliable connections: who hears a request, what it does there, and what becomes of one that nobody answers.
#include <algorithm>

#include "fabric/world.hpp"

namespace weft::simulated_verbs {
namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t largest_step = 128 * 1024, paced_step = 16 * 1024;
constexpr std::uint32_t psn_bits = 0xff'ffff;

enum class Step : std::uint8_t { moved, waiting, unheard };

// Completions.

void complete(QueuePair& pair, std::uint32_t handle, ibv_wc entry, std::uint64_t sequence) {
  CompletionQueue& queue = world.completion_queues.at(handle);
  CompletionRing& ring = *queue.ring;
  if (ring.written - ring.taken == ring.size) return complain(*pair.owner, "a completion queue overruns");
  entry.qp_num = pair.number;
  ring[ring.written] = {entry, pair.made.cookie, sequence};
  ++ring.written;
  // It fails only if the process has gone.
  if (ring.is_armed.exchange(false)) std::ignore = ::write(queue.channel.get(), &queue.cookie, sizeof queue.cookie);
}

ibv_wc_opcode completion_of(ibv_wr_opcode opcode) {
  switch (opcode) {
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM:
      return IBV_WC_RDMA_WRITE;
    case IBV_WR_RDMA_READ:
      return IBV_WC_RDMA_READ;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
      return IBV_WC_COMP_SWAP;
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
      return IBV_WC_FETCH_ADD;
    case IBV_WR_BIND_MW:
      return IBV_WC_BIND_MW;
    case IBV_WR_LOCAL_INV:
      return IBV_WC_LOCAL_INV;
    default:
      return IBV_WC_SEND;
  }
}

/// Only the id, the status and the queue pair of a failed completion mean anything.
ibv_wc entry_for(const Request& request, ibv_wc_status status) {
  ibv_wc entry{};
  if (status != IBV_WC_SUCCESS) entry.byte_len = entry.imm_data = 0xdead;
  entry.wr_id = request.id;
  entry.status = status;
  return entry;
}

void finish_first(QueuePair& pair, ibv_wc_status status) {
  const Request& request = pair.sends.front().request;
  ibv_wc entry = entry_for(request, status);
  if (status == IBV_WC_SUCCESS) {
    entry.opcode = completion_of(request.opcode);
    entry.byte_len = static_cast<std::uint32_t>(request.size);
  }
  if (status != IBV_WC_SUCCESS || (request.flags & IBV_SEND_SIGNALED) != 0)
    complete(pair, pair.made.sends_to, entry, request.sequence);
  pair.sends.pop_front();
}

// Routes.

/// Its number among the `cards`.
unsigned port_of(const QueuePair& pair) { return pair.owner->card + (pair.attributes.port_num == 2 ? 1 : 0); }
const Card& card_of(const QueuePair& pair) { return world.fabric.cards[port_of(pair)]; }
const Route& route(const QueuePair& from, const QueuePair& to) {
  return world.fabric.routes[port_of(from)][port_of(to)];
}
std::uint64_t mtu_of(const QueuePair& pair) { return 128U << pair.attributes.path_mtu; }

/// Two limited members of a partition do not hear each other.
bool share_a_partition(const QueuePair& from, const QueuePair& to) {
  const unsigned mine = card_of(from).pkeys[from.attributes.pkey_index];
  const unsigned theirs = card_of(to).pkeys[to.attributes.pkey_index];
  return (mine & 0x7fffU) != 0 && ((mine ^ theirs) & 0x7fffU) == 0 && ((mine | theirs) & 0x8000U) != 0;
}

/// The queue pair that takes the packets of `from`, if any does.
QueuePair* hearer_of(const QueuePair& from) {
  const auto found = world.pairs.find(from.attributes.dest_qp_num);
  if (found == world.pairs.end()) return nullptr;
  QueuePair& to = found->second;
  const Card &here = card_of(from), &there = card_of(to);
  const ibv_ah_attr& address = from.attributes.ah_attr;
  const ibv_gid gid = gid_of(there, port_of(to), address.grh.sgid_index);
  const bool is_addressed = (there.is_ethernet || address.dlid == there.lid) &&
                            (address.is_global == 0 || std::ranges::equal(address.grh.dgid.raw, gid.raw));
  const bool is_linked = here.is_up && there.is_up && here.is_ethernet == there.is_ethernet && route(from, to).is_open;
  const bool is_ready = (to.state() == IBV_QPS_RTR || to.state() == IBV_QPS_RTS) && from.ece_options == to.ece_options;
  return is_addressed && is_linked && is_ready && share_a_partition(from, to) ? &to : nullptr;
}

/// Charges a step to both cards.
void pace(QueuePair& pair, const QueuePair& from, const QueuePair& to, std::uint64_t size) {
  world.totals.bytes_sent[port_of(from)] += size;
  for (const unsigned card : {port_of(from), port_of(to)}) {
    const std::uint64_t rate = world.fabric.cards[card].bytes_per_second;
    if (rate == 0) continue;
    Time& until = world.busy_until[card];
    // A card that has been idle may catch up on a little, as this process wakes late.
    until = std::max(until, Clock::now() - 1ms) + std::chrono::nanoseconds{size * 1'000'000'000 / rate};
    pair.not_before = std::max(pair.not_before, until);
  }
}

// One request.

/// Calls `use` with each place of a request's own memory from `offset`, and its part of `bytes`.
/// Returns IBV_WC_GENERAL_ERR if the process has gone.
ibv_wc_status for_pieces(const QueuePair& pair, const Request& request, std::uint64_t offset,
                         std::span<std::byte> bytes, unsigned rights, const auto& use) {
  for (const ibv_sge& piece : std::span{request.pieces}.first(request.piece_count)) {
    const std::uint64_t skipped = std::min<std::uint64_t>(offset, piece.length);
    const std::uint64_t size = std::min<std::uint64_t>(piece.length - skipped, bytes.size());
    offset -= skipped;
    if (size == 0) continue;
    const std::optional<Place> place = translate(pair, piece.lkey, piece.addr + skipped, size, rights);
    if (!place) return IBV_WC_LOC_PROT_ERR;
    if (!use(*place, bytes.first(size))) return IBV_WC_GENERAL_ERR;
    bytes = bytes.subspan(size);
  }
  return bytes.empty() ? IBV_WC_SUCCESS : IBV_WC_LOC_LEN_ERR;
}

ibv_wc_status scatter(QueuePair& pair, const Request& request, std::uint64_t offset, std::span<std::byte> bytes) {
  return for_pieces(pair, request, offset, bytes, IBV_ACCESS_LOCAL_WRITE,
                    [&](const Place& place, std::span<std::byte> part) { return store(pair, place, part, false); });
}

/// One step of the first request of `pair` that has not been applied.
class Exchange {
 public:
  Exchange(QueuePair& pair, QueuePair& peer, bool is_answered)
      : pair_(pair), peer_(peer), work_(pair.sends[pair.applied]), request_(work_.request), is_answered_(is_answered) {}

  Step run() {
    const ibv_wr_opcode opcode = request_.opcode;
    const bool is_atomic = opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    const bool is_read = opcode == IBV_WR_RDMA_READ;
    const bool is_send = opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
    const QueuePair &from = is_read ? peer_ : pair_, &to = is_read ? pair_ : peer_;
    if (peer_.attributes.rq_psn != pair_.attributes.sq_psn || ((is_read || is_atomic) && !is_answered_) ||
        std::min(request_.size, mtu_of(from)) > std::min({route(from, to).mtu, card_of(from).mtu, card_of(to).mtu})) {
      return Step::unheard;
    }
    if (mtu_of(from) != mtu_of(to) && request_.size > std::min(mtu_of(from), mtu_of(to)))
      return refuse(IBV_WC_REM_INV_REQ_ERR);
    if ((is_read || is_atomic) && pair_.attributes.max_rd_atomic > peer_.attributes.max_dest_rd_atomic)
      return refuse(IBV_WC_REM_INV_REQ_ERR);

    const bool is_paced = card_of(from).bytes_per_second != 0 || card_of(to).bytes_per_second != 0;
    const std::uint64_t step = is_send ? request_.size : is_paced ? paced_step : largest_step;
    static std::vector<std::byte> wire;
    wire.resize(std::max(wire.size(), step));
    bytes_ = std::span{wire}.first(std::min(request_.size - work_.moved, step));
    const bool is_last = work_.moved + bytes_.size() == request_.size;
    const bool takes_receive = is_send || (opcode == IBV_WR_RDMA_WRITE_WITH_IMM && is_last);
    if (takes_receive && receives().empty()) return wait_for_a_receive();

    const std::optional<Step> trouble = is_send ? send() : is_read ? read() : is_atomic ? apply_atomic() : write();
    if (trouble) return *trouble;
    pace(pair_, from, to, bytes_.size());
    work_.moved += bytes_.size();
    if (takes_receive) complete_receive(is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
    if (!is_last) return Step::moved;
    peer_.attributes.rq_psn = pair_.attributes.sq_psn = (pair_.attributes.sq_psn + 1) & psn_bits;
    return end(IBV_WC_SUCCESS);
  }

 private:
  std::deque<Request>& receives() {
    const std::uint32_t shared = peer_.made.shared_receives;
    return shared != 0 ? world.receive_queues.at(shared).posted : peer_.receives.posted;
  }

  Step end(ibv_wc_status status) {
    work_.status = status;
    pair_.not_ready = 0;
    ++pair_.applied;
    return Step::moved;
  }

  /// The responder refuses, which breaks both ends.
  Step refuse(ibv_wc_status status) {
    raise_event(*peer_.owner, status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR,
                peer_.number);
    return fail_at_peer(status);
  }
  Step fail_at_peer(ibv_wc_status status) {
    if (&peer_ != &pair_) break_pair(peer_);
    return end(status);
  }

  std::optional<Step> trouble_here(ibv_wc_status status) {
    if (status == IBV_WC_SUCCESS) return std::nullopt;
    if (status == IBV_WC_GENERAL_ERR) return Step::unheard;
    work_.needs_answer = false;
    return end(status);
  }

  Step wait_for_a_receive() {
    if (!is_answered_) return Step::unheard;
    ++world.totals.receivers_not_ready;
    const unsigned retries = pair_.attributes.rnr_retry;
    if (retries != 7 && pair_.not_ready++ == retries) return end(IBV_WC_RNR_RETRY_EXC_ERR);
    pair_.not_before = Clock::now() + 640us;
    return Step::waiting;
  }

  std::optional<Step> gather() {
    if ((request_.flags & IBV_SEND_INLINE) != 0) {
      std::copy_n(request_.bytes.begin(), bytes_.size(), bytes_.begin());
      return std::nullopt;
    }
    return trouble_here(for_pieces(pair_, request_, work_.moved, bytes_, 0, [&](const Place& place, auto part) {
      return place.dma_buf ? load(pair_, place, part) : place.read(part);
    }));
  }

  /// Calls `use` with the remote place of this step. The key of a request without bytes is not looked at.
  std::optional<Step> at_peer(unsigned right, const auto& use) {
    if ((peer_.attributes.qp_access_flags & right) == 0) return refuse(IBV_WC_REM_INV_REQ_ERR);
    if (request_.size == 0) return std::nullopt;
    std::optional<Place> place = translate(peer_, request_.rkey, request_.address, request_.size, right);
    if (!place) return refuse(IBV_WC_REM_ACCESS_ERR);
    place->address += work_.moved;
    return use(*place) ? std::nullopt : std::optional{Step::unheard};
  }

  std::optional<Step> send() {
    if (const std::optional<Step> trouble = gather()) return trouble;
    const ibv_wc_status status = scatter(peer_, receives().front(), 0, bytes_);
    if (status == IBV_WC_SUCCESS) return std::nullopt;
    if (status == IBV_WC_GENERAL_ERR) return Step::unheard;
    complete(peer_, peer_.made.receives_to, entry_for(receives().front(), status), 0);
    receives().pop_front();
    return fail_at_peer(status == IBV_WC_LOC_LEN_ERR ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR);
  }

  std::optional<Step> write() {
    if (const std::optional<Step> trouble = gather()) return trouble;
    return at_peer(IBV_ACCESS_REMOTE_WRITE, [&](const Place& place) { return store(peer_, place, bytes_, true); });
  }

  std::optional<Step> read() {
    const auto trouble =
        at_peer(IBV_ACCESS_REMOTE_READ, [&](const Place& place) { return load(peer_, place, bytes_); });
    return trouble ? trouble : trouble_here(scatter(pair_, request_, work_.moved, bytes_));
  }

  /// As with IBV_ATOMIC_HCA, a processor may come between the read and the write.
  std::optional<Step> apply_atomic() {
    std::uint64_t word = 0;
    if (request_.size != sizeof word || request_.address % sizeof word != 0) return refuse(IBV_WC_REM_INV_REQ_ERR);
    const auto trouble = at_peer(IBV_ACCESS_REMOTE_ATOMIC, [&](const Place& place) {
      land_writes_of(peer_);
      if (!load(peer_, place, bytes_)) return false;
      std::memcpy(&word, bytes_.data(), sizeof word);
      const bool is_add = request_.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
      if (!is_add && word != request_.operand) return true;
      word = is_add ? word + request_.operand : request_.swap;
      return place.write(std::as_bytes(std::span{&word, 1}));
    });
    return trouble ? trouble : trouble_here(scatter(pair_, request_, 0, bytes_));
  }

  void complete_receive(ibv_wc_opcode opcode) {
    land_writes_of(peer_);
    const bool is_lost = card_of(peer_).loses_receives && &peer_ != &pair_;
    ibv_wc entry = entry_for(receives().front(), is_lost ? IBV_WC_GENERAL_ERR : IBV_WC_SUCCESS);
    receives().pop_front();
    if (is_lost) {
      complete(peer_, peer_.made.receives_to, entry, 0);
      return break_pair(peer_);
    }
    entry.opcode = opcode;
    entry.byte_len = static_cast<std::uint32_t>(request_.size);
    if (request_.opcode != IBV_WR_SEND) {
      entry.wc_flags = IBV_WC_WITH_IMM;
      entry.imm_data = request_.immediate;
    }
    complete(peer_, peer_.made.receives_to, entry, 0);
  }

  QueuePair& pair_;
  QueuePair& peer_;
  Work& work_;
  const Request& request_;
  bool is_answered_;
  std::span<std::byte> bytes_;
};

// One queue pair.

Step apply_next(QueuePair& pair, QueuePair* peer, bool is_answered) {
  const bool has_failed = pair.applied != 0 && pair.sends[pair.applied - 1].status != IBV_WC_SUCCESS;
  if (has_failed || pair.applied == pair.sends.size()) return Step::unheard;
  Work& work = pair.sends[pair.applied];
  const Request& request = work.request;
  if (work.not_before > Clock::now()) {
    pair.not_before = work.not_before;
    return Step::waiting;
  }
  if (request.opcode == IBV_WR_BIND_MW || request.opcode == IBV_WR_LOCAL_INV) {
    work.status = request.opcode == IBV_WR_BIND_MW ? bind_window(pair, request) : invalidate_window(pair, request.rkey);
    work.needs_answer = false;
    ++pair.applied;
    return Step::moved;
  }
  if (peer == nullptr) return Step::unheard;
  if (!route(pair, *peer).is_held) return Exchange{pair, *peer, is_answered}.run();
  pair.not_before = Clock::now() + 1ms;
  return Step::waiting;
}

/// As on a card, what was lost is sent again only after a whole time-out.
void time_out(QueuePair& pair) {
  const unsigned exponent = pair.attributes.timeout;
  if (exponent == 0 || pair.tries++ <= pair.attributes.retry_cnt) {
    pair.not_before = Clock::now() + 4096ns * (std::int64_t{1} << (exponent == 0 ? 14 : exponent));
    return;
  }
  ++world.totals.time_outs;
  finish_first(pair, IBV_WC_RETRY_EXC_ERR);
  break_pair(pair);
}

void step(QueuePair& pair) {
  QueuePair* peer = hearer_of(pair);
  const bool is_answered = peer != nullptr && hearer_of(*peer) == &pair;
  const Step outcome = apply_next(pair, peer, is_answered);
  bool has_advanced = outcome == Step::moved && is_answered;
  for (; pair.applied != 0 && (is_answered || !pair.sends.front().needs_answer); --pair.applied) {
    has_advanced = true;
    const ibv_wc_status status = pair.sends.front().status;
    finish_first(pair, status);
    if (status != IBV_WC_SUCCESS) return break_pair(pair);
  }
  if (has_advanced) {
    pair.tries = 0;
  } else if (outcome == Step::unheard) {
    time_out(pair);
  }
}

}  // namespace

void post_send(QueuePair& pair, std::span<const Request> requests) {
  for (const Request& request : requests) {
    // One request in a chain may be late, so that the rest of the chain is seen apart from its beginning.
    const bool is_late = world.fabric.liberties.delays_requests && world.random() % (4 * requests.size()) == 0;
    const std::chrono::microseconds delay{is_late ? world.random() % (world.random() % 16 == 0 ? 3000 : 200) : 0};
    ++world.totals.requests.at(request.opcode);
    pair.sends.push_back({request, Clock::now() + delay});
  }
  if (pair.state() == IBV_QPS_ERR) return break_pair(pair);
  world.busy_pairs.insert(pair.number);
}

void break_pair(QueuePair& pair) {
  land_writes_of(pair);
  const bool is_new = std::exchange(pair.attributes.qp_state, IBV_QPS_ERR) != IBV_QPS_ERR;
  pair.applied = 0;
  while (!pair.sends.empty()) finish_first(pair, IBV_WC_WR_FLUSH_ERR);
  for (const Request& receive : std::exchange(pair.receives.posted, {}))
    complete(pair, pair.made.receives_to, entry_for(receive, IBV_WC_WR_FLUSH_ERR), 0);
  if (is_new && pair.made.shared_receives != 0) raise_event(*pair.owner, IBV_EVENT_QP_LAST_WQE_REACHED, pair.number);
}

Time move_traffic() {
  constexpr auto longest_turn = 200us;
  std::vector<std::uint32_t> numbers{world.busy_pairs.begin(), world.busy_pairs.end()};
  if (world.fabric.liberties.delays_requests) std::ranges::shuffle(numbers, world.random);
  Time next = Time::max();
  for (const std::uint32_t number : numbers) {
    QueuePair& pair = world.pairs.at(number);
    const Time end = Clock::now() + longest_turn;
    for (Time now = end - longest_turn; now < end && now >= pair.not_before && !pair.sends.empty(); now = Clock::now())
      step(pair);
    if (pair.sends.empty()) {
      world.busy_pairs.erase(number);
    } else {
      next = std::min(next, pair.not_before);
    }
  }
  return std::min(next, land_due_writes());
}

}  // namespace weft::simulated_verbs
