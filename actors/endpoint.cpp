// The public Endpoint: each function hands over to its protocol actor.
#include <weft/endpoint.hpp>

#include "actors/message/in_slot.hpp"
#include "actors/message/receive.hpp"
#include "actors/message/send.hpp"
#include "actors/rma/atomic.hpp"
#include "actors/rma/flush.hpp"
#include "actors/rma/put_read.hpp"
#include "actors/worker/inspect.hpp"
#include "actors/worker/peer.hpp"
#include "actors/worker/worker_core.hpp"

namespace weft {
namespace {

using detail::AtomicKind;
using detail::Direction;
using detail::Space;
using detail::start_rma;

detail::Peer& peer_of(const Endpoint& endpoint) noexcept { return *detail::Peer::of(endpoint); }

template <class T = void>
[[gnu::cold, gnu::noinline]] Future<T> empty() {
  return Future<T>{
      detail::make_error(Errc::invalid_argument, "the endpoint is empty: it was never connected, or was moved from")};
}

}  // namespace

[[gnu::flatten]] Future<void> Endpoint::send_buffer(Tag tag, const ConstBuffer& payload) const {
  if (peer_ && send_in_slot(peer_of(*this), Space::tag, tag.value, {}, payload)) [[likely]]
    return Future<void>{std::in_place};
  return peer_ ? send_tagged(peer_of(*this), tag.value, payload, false) : empty();
}

Future<void> Endpoint::send_sync(Tag tag, ConstBuffer payload) const {
  return peer_ ? send_tagged(peer_of(*this), tag.value, payload, true) : empty();
}

[[gnu::flatten]] Future<Message> Endpoint::receive(Tag tag, MutableBuffer buffer) const {
  return peer_ ? receive_soonest(peer_of(*this).worker, tag, Match::all_bits, *this, buffer) : empty<Message>();
}

[[gnu::flatten]] Future<void> Endpoint::send_active_buffers(std::uint16_t id, const ConstBuffer& header,
                                                            const ConstBuffer& payload) const {
  if (peer_ && send_in_slot(peer_of(*this), Space::active, id, header, payload)) [[likely]]
    return Future<void>{std::in_place};
  return peer_ ? detail::send_active(peer_of(*this), id, header, payload) : empty();
}

Future<void> Endpoint::put_buffer(const ConstBuffer& local, const RemoteSlice& remote, const Signal& signal,
                                  Completion completion) const {
  return peer_ ? detail::put_slice(peer_of(*this), local, remote, signal, completion) : empty();
}

Future<void> Endpoint::put(std::span<const Element> elements, const Signal& signal, Completion completion) const {
  return peer_ ? start_rma({peer_of(*this), Direction::write, signal, completion}, elements) : empty();
}

Future<void> Endpoint::put(std::span<const PagePair> pairs, const Signal& signal, Completion completion) const {
  return peer_ ? start_rma({peer_of(*this), Direction::write, signal, completion}, pairs) : empty();
}

Future<void> Endpoint::put(const Pages& local, const RemotePages& remote, const Signal& signal,
                           Completion completion) const {
  return peer_ ? start_rma({peer_of(*this), Direction::write, signal, completion}, local, remote) : empty();
}

Future<void> Endpoint::read_buffer(const MutableBuffer& local, const RemoteSlice& remote, const Signal& signal) const {
  return peer_ ? detail::read_slice(peer_of(*this), local, remote, signal) : empty();
}

Future<void> Endpoint::read(std::span<const Element> elements, const Signal& signal) const {
  return peer_ ? start_rma({peer_of(*this), Direction::read, signal}, elements) : empty();
}

Future<void> Endpoint::read(std::span<const PagePair> pairs, const Signal& signal) const {
  return peer_ ? start_rma({peer_of(*this), Direction::read, signal}, pairs) : empty();
}

Future<void> Endpoint::read(const Pages& local, const RemotePages& remote, const Signal& signal) const {
  return peer_ ? start_rma({peer_of(*this), Direction::read, signal}, local, remote) : empty();
}

Future<void> Endpoint::notify(ConstBuffer bytes, Completion completion) const {
  if (!peer_) return empty();
  const Signal note = Signal::note(bytes);
  return start_rma({peer_of(*this), Direction::write, note, completion, true}, std::span<const Element>{});
}

Future<std::uint64_t> Endpoint::fetch_add(const RemoteSlice& word, std::uint64_t amount) const {
  return peer_ ? detail::atomic(peer_of(*this), word, {AtomicKind::add, amount, 0}) : empty<std::uint64_t>();
}

Future<std::uint64_t> Endpoint::swap(const RemoteSlice& word, std::uint64_t value) const {
  return peer_ ? detail::atomic(peer_of(*this), word, {AtomicKind::swap, value, 0}) : empty<std::uint64_t>();
}

Future<std::uint64_t> Endpoint::compare_swap(const RemoteSlice& word, std::uint64_t expected,
                                             std::uint64_t desired) const {
  return peer_ ? detail::atomic(peer_of(*this), word, {AtomicKind::compare_swap, desired, expected})
               : empty<std::uint64_t>();
}

Future<void> Endpoint::flush() const { return peer_ ? detail::flush(peer_of(*this)) : empty(); }
Future<void> Endpoint::close() const { return peer_ ? detail::close(peer_of(*this)) : empty(); }
Future<void> Endpoint::closed() const { return peer_ ? detail::closed(peer_of(*this)) : empty(); }

std::string Endpoint::name() const { return peer_ ? peer_of(*this).name : ""; }
std::string Endpoint::peer_name() const { return peer_ ? peer_of(*this).worker_name : ""; }
bool Endpoint::alive() const noexcept { return peer_ && peer_of(*this).published_verdict() == nullptr; }

std::string Endpoint::explain() const {
  std::string text = "an empty endpoint\n";
  if (peer_) inspect(peer_of(*this).worker, [&] { text = peer_of(*this).explain(); });
  return text;
}

Metrics Endpoint::metrics() const {
  Metrics metrics;
  if (peer_) inspect(peer_of(*this).worker, [&] { metrics = peer_of(*this).snapshot(); });
  return metrics;
}

}  // namespace weft
