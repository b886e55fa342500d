// A message that is here, whole or only announced, and has not yet been handed over.
#pragma once

#include <weft/message.hpp>

#include "actors/wire/frames.hpp"

namespace weft::detail {

class Inbox;
class RendezvousReceive;

struct InOrder;
struct WithTag;

/// A message waits in two queues: the worker's, and its source's.
enum class MatchScope : std::uint8_t { worker, source };

/// A message's place in one queue.
struct QueuePlace final : Pooled, Link<InOrder>, Link<WithTag> {
  explicit QueuePlace(InboundMessage& owner, std::unique_ptr<QueuePlace> others = {}) noexcept
      : message(owner), more(std::move(others)) {}
  void leave() noexcept {
    Link<InOrder>::unlink();
    Link<WithTag>::unlink();
    more.reset();
  }

  InboundMessage& message;
  std::uint64_t order = 0;
  std::unique_ptr<QueuePlace> more;  ///< Its places in that queue's indices for masks.
};

/// The inbox of its sender makes and deletes it.
struct InboundMessage final : Pooled, Link<InboundMessage> {
  InboundMessage(Inbox& owner, Space kind, std::uint64_t tag_or_id, std::uint64_t payload_size) noexcept
      : inbox(owner), tag(tag_or_id), size(payload_size), space(kind) {}

  [[nodiscard]] Bytes header() const noexcept { return bytes.bytes().first(header_size); }
  /// The payload that came in the same frame, and so has taken byte credit.
  [[nodiscard]] Bytes carried() const noexcept { return bytes.bytes().subspan(header_size); }
  [[nodiscard]] Bytes payload() const noexcept { return fetched.size() != 0 ? fetched.bytes() : carried(); }
  /// Takes it out of the queues that it waits in.
  void dequeue() noexcept {
    for (QueuePlace& place : places) place.leave();
  }
  /// Whether it waits for a receive or a handler. If not, a claim or a receive has it.
  [[nodiscard]] bool is_queued() const noexcept { return places.back().Link<InOrder>::is_linked(); }

  std::array<QueuePlace, 2> places{QueuePlace{*this}, QueuePlace{*this}};  ///< By `MatchScope`.
  Inbox& inbox;
  std::uint64_t tag;
  std::uint64_t size;
  std::uint64_t order = 0;    ///< Its place among the messages of its matcher.
  std::uint64_t send_id = 0;  ///< Not 0 while the sender waits for a receipt.
  Handle window;              ///< The sender's key for reading the payload, if it gave one.
  Block bytes;                ///< The header, and then the carried payload.
  Block fetched;              ///< The payload of a large active message, once it is here.
  RendezvousReceive* receiving = nullptr;
  Error failure;  ///< Why it can no longer be received.
  std::uint16_t header_size = 0;
  Space space;
  Location source;
  Priority priority = Priority::by_size;
  bool has_payload = true;
};

}  // namespace weft::detail
