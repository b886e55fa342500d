// The poller of one completion queue, and the shared receive queue that all of a worker's on one card draw on.
//
// A completion queue cannot overrun: it books a completion for every shared receive, and for every request that a queue
// pair may have out, since they can all fail at once. A receive is posted for every credit, up to a fixed number, so
// that memory does not grow with the peers. If more packets than that come before the worker polls, the card has their
// senders try again.
#pragma once

#include <unordered_map>

#include "transports/verbs/buffers.hpp"

namespace weft::detail::verbs {

class QueuePair;

/// The low bits of a request's id say what it is, since a failed completion does not.
enum class RequestKind : std::uint8_t { send, shared_receive, own_receive, gate_receive };

class SharedReceives : Immovable {
 public:
  /// There is no queue if the card has none.
  SharedReceives(std::shared_ptr<Card> card, BufferPool& buffers);

  [[nodiscard]] ibv_srq* get() const noexcept { return queue_.get(); }
  [[nodiscard]] unsigned capacity() const noexcept { return capacity_; }
  /// Keeps that many more receives posted, as far as they fit, until `release`. Throws.
  void reserve(unsigned count);
  void release(unsigned count) noexcept { reserved_ -= count; }
  /// Takes back the buffer of a receive that has completed. Throws.
  void recycle(Buffer& buffer);

 private:
  void post(Buffer& buffer);

  std::shared_ptr<Card> card_;
  BufferPool& buffers_;
  Owned<ibv_srq> queue_;
  unsigned capacity_ = 0;
  unsigned reserved_ = 0;
  unsigned posted_ = 0;
};

class CompletionQueue final : Poller {
 public:
  /// The most requests in one chain, and the most pieces of local memory in one request.
  static constexpr unsigned max_chain = 130, max_pieces = 4;

  CompletionQueue(EventLoop& loop, std::shared_ptr<Card> card, BufferPool& buffers, SharedReceives& receives,
                  unsigned size);
  ~CompletionQueue();

  [[nodiscard]] Card& card() const noexcept { return *card_; }
  [[nodiscard]] BufferPool& buffers() const noexcept { return buffers_; }
  [[nodiscard]] ibv_cq* get() const noexcept { return queue_.get(); }
  [[nodiscard]] bool has_room(unsigned completions) const noexcept { return completions <= room_; }
  /// Returns a number that tells the pair's completions from those of an earlier one with its number.
  std::uint32_t add(QueuePair& pair, unsigned completions);
  void remove(QueuePair& pair, unsigned completions) noexcept;
  /// Takes a pair that nobody needs any more, and destroys it once it has let go of the shared receives.
  void destroy_when_drained(std::unique_ptr<QueuePair>& pair);

  [[nodiscard]] SharedReceives& shared_receives() const noexcept { return receives_; }

  /// Has the loop poll, because a completion is coming.
  void expect() { activate(); }
  /// Hands out all that has completed so far.
  void drain();

  /// Where the pairs build their chains, one at a time.
  std::array<ibv_send_wr, max_chain> requests{};
  std::array<std::array<ibv_sge, max_pieces>, max_chain> pieces{};

 private:
  bool poll() override;
  WakeUp arm() override;
  void on_event();
  void on(const ibv_wc& completion);
  void sweep();

  std::shared_ptr<Card> card_;
  BufferPool& buffers_;
  SharedReceives& receives_;
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> queue_;
  Watch watch_;
  bool is_notifying_ = false;
  unsigned size_;
  unsigned room_;
  std::uint32_t serial_ = 0;
  std::unordered_map<std::uint32_t, QueuePair*> pairs_;
  std::vector<std::unique_ptr<QueuePair>> draining_;
  Timer sweep_{Callback::to<&CompletionQueue::sweep>(this), Timer::Kind::quiet};
};

/// Posts a buffer to a receive queue of either kind. Throws.
template <class Queue>
void post_buffer(Queue* queue, int (*post)(Queue*, ibv_recv_wr*, ibv_recv_wr**), Card& card, Buffer& buffer,
                 RequestKind kind) {
  ibv_sge room = buffer.piece(card, 0, max_packet);
  ibv_recv_wr request{reinterpret_cast<std::uintptr_t>(&buffer) | static_cast<unsigned>(kind), nullptr, &room, 1};
  ibv_recv_wr* refused = nullptr;
  if (const int error = post(queue, &request, &refused)) throw_device_error(card.context(), "take a receive", error);
}

}  // namespace weft::detail::verbs
