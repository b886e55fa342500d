// A flush waits for two things side by side. With neither outstanding, it needs nothing from the peer.
#include "actors/peer/peer_operation.hpp"
#include "actors/rma/rma_initiator.hpp"
#include "engine/support/assert.hpp"

namespace weft::detail {
namespace {

class FlushOperation final : public PeerOperation<void>, InflightOps::Entry, SendQueue::Entry, PendingRequest {
 public:
  FlushOperation(PeerServices& peer, RmaInitiator& rma) noexcept
      : PeerOperation(peer, OperationKind::flush), rma_(rma) {}

 private:
  /// How far the peer's confirmation of the earlier messages and notes has come.
  enum class Messages : std::uint8_t { confirmed, queued, asked };

  void start() override {
    or_fail_for_memory([this] { begin(); });
  }
  void abandon(const Error& cause) override { on_end(cause); }

  void begin() {
    begin_metering(0);
    if (wants_range()) start_range();
    row_ = &peer_.metrics().of(kind());
    if (fail_if_closed()) return;
    peer_.track_kernel_posts();
    InflightOps& inflight = rma_.inflight();
    last_round_ = inflight.end_round();
    notes_covered_ = queue().notes_sent();
    if (queue().has_unconfirmed()) ask_peer();
    if (!inflight.empty()) return inflight.add_barrier(*this);
    inflight.add(*this, false);
    on_first();
  }

  void ask_peer() {
    WEFT_ASSERT(messages_ == Messages::confirmed);
    messages_ = Messages::queued;
    queue().enqueue(*this);
  }

  bool try_send() override {
    WEFT_ASSERT(messages_ == Messages::queued);
    SendQueue::Entry::unlink();
    messages_covered_ = queue().messages_sent();
    notes_covered_ = queue().notes_sent();
    id_ = peer_.requests().add(*this);
    messages_ = Messages::asked;
    peer_.outbox().send(Flush{.id = id_});
    return true;
  }

  void on_answer(const Answer& /*answer*/) override {
    WEFT_ASSERT(messages_ == Messages::asked);
    messages_ = Messages::confirmed;
    peer_.requests().remove(id_);
    queue().confirm(messages_covered_);
    advance();
  }

  void on_first() override {
    WEFT_ASSERT(!notes_wanted_);
    notes_wanted_ = queue().notes_sent();
    advance();
  }

  void advance() {
    if (!notes_wanted_ || messages_ != Messages::confirmed) return;
    // An earlier put may have sent its note after this flush's frame, and that note has to be confirmed too.
    if (notes_covered_ < *notes_wanted_) return ask_peer();
    // A copy into mapped memory succeeds even if its owner has died. So a flush that has not heard from the peer
    // checks for that, and leaves it to the end of the connection to fail it.
    if (messages_covered_ == 0 && rma_.is_peer_gone()) return;
    const Error unseen = rma_.inflight().take_failure(last_round_);
    leave();
    // Copies into mapped memory are plain stores. The fence has them seen before whatever follows the flush, loads too.
    SplitFence::full();
    if (!unseen) return finish_metered();
    finish_with(error_quoting(code_of(unseen), "an earlier operation, whose future was dropped, has failed: ", unseen));
  }

  void stop(Errc reason) override { on_end(stopped(reason)); }
  void on_end(const Error& cause) override {
    leave();
    fail_in_flight(cause);
  }

  void leave() {
    if (messages_ == Messages::asked) peer_.requests().remove(id_);
    if (SendQueue::Entry::is_linked()) queue().remove(*this);
    rma_.inflight().remove(*this);
  }

  [[nodiscard]] SendQueue& queue() const noexcept { return rma_.send_queue(); }

  Messages messages_ = Messages::confirmed;
  RmaInitiator& rma_;
  std::uint64_t id_ = 0;
  std::uint64_t last_round_ = 0;
  // How many messages and notes had been sent before the `Flush` frame.
  std::uint64_t messages_covered_ = 0;
  std::uint64_t notes_covered_ = 0;
  std::optional<std::uint64_t> notes_wanted_;  // Once the earlier operations are done: the notes sent by then.
};

}  // namespace

Future<void> flush(PeerServices& peer, RmaInitiator& rma) { return launch<FlushOperation>(peer.executor, peer, rma); }

}  // namespace weft::detail
