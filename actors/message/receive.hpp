// The ways to take a message out of a worker: receiving, claiming, probing, and waiting for a note.
#pragma once

#include <weft/message.hpp>

#include <optional>

namespace weft::detail {

class WorkerCore;

/// `source` is the match's own, or the endpoint that was asked.
Future<Message> receive(WorkerCore& worker, Tag tag, std::uint64_t mask, const Endpoint& source,
                        const MutableBuffer& buffer);
Future<OwnedMessage> receive_allocating(WorkerCore& worker, const Match& match);
Future<Message> receive_claimed(WorkerCore& worker, Claim& claim, const MutableBuffer& buffer);
Future<Claim> claim(WorkerCore& worker, const Match& match);
Future<std::optional<Message>> probe(WorkerCore& worker, const Match& match);
Future<Note> next_note(WorkerCore& worker);

/// On the worker.
Claim claim_for(InboundMessage& arrival);

}  // namespace weft::detail
