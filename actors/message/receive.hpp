// Receiving, claiming and probing messages, and waiting for notes. Any thread may call.
#pragma once

#include <weft/message.hpp>

#include <optional>

#include "actors/message/inbox.hpp"

namespace weft::detail {

/// Tries the immediate path under a `FastEntry`. If that has changed nothing, it gives what `otherwise` does.
template <class Otherwise>
[[gnu::always_inline]] inline Future<Message> dash_receive(MessageDispatcher& dispatcher, const TagFilter& filter,
                                                           const MutableBuffer& buffer, Otherwise otherwise) {
  if (const Executor::FastEntry fast_entry{dispatcher.executor}; fast_entry) [[likely]] {
    Inbox* inbox = dispatcher.likely_sender(filter);
    LocalBytes bytes;
    Tag tag;
    std::size_t size = 0;
    if (inbox != nullptr && &inbox->dispatcher() == &dispatcher && resolve(buffer, true, bytes) && is_on_host(bytes) &&
        inbox->try_now(fast_entry, filter, bytes, tag, size)) [[likely]]
      return Future<Message>{std::in_place, {inbox->peer().batched_handle(), tag, size}};
  }
  return otherwise();
}

// If the filter names a source, `source` is a handle of that peer, which the operation keeps.

Future<Message> receive(MessageDispatcher& dispatcher, const TagFilter& filter, const Endpoint& source,
                        const MutableBuffer& buffer);
Future<OwnedMessage> receive_allocating(MessageDispatcher& dispatcher, const TagFilter& filter, const Endpoint& source);
Future<Claim> claim(MessageDispatcher& dispatcher, const TagFilter& filter, const Endpoint& source);
Future<std::optional<Message>> probe(MessageDispatcher& dispatcher, const TagFilter& filter, const Endpoint& source);

/// Moves from `claim` only if the arguments are good.
Future<Message> receive_claimed(MessageDispatcher& dispatcher, Claim& claim, const MutableBuffer& buffer);
Future<Note> next_note(MessageDispatcher& dispatcher, Inbox* from = nullptr, const Endpoint& source = {});

/// Hands a message that is in no queue to the application. Only on the worker.
Claim claim_for(InboundMessage& message);

}  // namespace weft::detail
