// The public Endpoint: each function hands over to its protocol.
#include <weft/endpoint.hpp>

#include "actors/message/receive.hpp"
#include "actors/message/send.hpp"
#include "actors/rma/put_read.hpp"
#include "actors/worker/peer.hpp"
#include "actors/worker/worker_core.hpp"

namespace weft {
namespace {

using detail::AtomicKind;
using detail::Direction;
using detail::Internals;
using detail::Space;

detail::Peer& peer_of(const Endpoint& endpoint) noexcept { return *detail::Peer::of(endpoint); }

template <class T = void>
[[gnu::cold, gnu::noinline]] Future<T> empty() {
  return Future<T>{
      detail::make_error(Errc::invalid_argument, "the endpoint is empty: it was never connected, or was moved from")};
}

template <class... Sides>
[[gnu::noinline]] Future<void> rma_on(const Endpoint& endpoint, Direction direction, const Signal& signal,
                                      Completion completion, const Sides&... sides) {
  if (!endpoint) return empty();
  return detail::start_rma(
      {peer_of(endpoint), peer_of(endpoint).rma(), direction, signal, completion, endpoint.priority()}, sides...);
}

[[gnu::always_inline]] inline Future<void> move_slice(const Endpoint& endpoint, Direction direction,
                                                      const Signal& signal, Completion completion,
                                                      const ConstBuffer& local, const RemoteSlice& remote) {
  if (endpoint && !Internals::is_set(signal) &&
      dash_copy(peer_of(endpoint), peer_of(endpoint).rma(), direction, local, remote)) [[likely]]
    return detail::moved_in_call(local.size());
  return rma_on(endpoint, direction, signal, completion, local, remote);
}

Future<std::uint64_t> atomic_on(const Endpoint& endpoint, const RemoteSlice& word,
                                const detail::AtomicRequest& request) {
  return endpoint ? detail::atomic(peer_of(endpoint), peer_of(endpoint).rma(), word, request) : empty<std::uint64_t>();
}

}  // namespace

[[gnu::flatten]] Future<void> Endpoint::send_buffer(Tag tag, const ConstBuffer& payload) const {
  if (peer_ && dash_send(peer_of(*this), peer_of(*this).send_queue(), Space::tag, tag.value, {}, payload)) [[likely]]
    return Future<void>{std::in_place};
  return peer_ ? send_tagged(peer_of(*this), peer_of(*this).send_queue(), tag.value, payload, priority_) : empty();
}

Future<void> Endpoint::send_sync(Tag tag, ConstBuffer payload) const {
  return peer_ ? send_tagged(peer_of(*this), peer_of(*this).send_queue(), tag.value, payload, priority_, true)
               : empty();
}

[[gnu::flatten]] Future<Message> Endpoint::receive(Tag tag, MutableBuffer buffer) const {
  if (!peer_) return empty<Message>();
  detail::Inbox& inbox = peer_of(*this).inbox();
  return dash_receive(inbox.dispatcher(), {tag.value, Match::all_bits, &inbox}, buffer, [&] {
    return detail::receive(inbox.dispatcher(), {tag.value, Match::all_bits, &inbox}, *this, buffer);
  });
}

[[gnu::flatten]] Future<void> Endpoint::send_active_buffers(std::uint16_t id, const ConstBuffer& header,
                                                            const ConstBuffer& payload) const {
  if (peer_ && dash_send(peer_of(*this), peer_of(*this).send_queue(), Space::active, id, header, payload)) [[likely]]
    return Future<void>{std::in_place};
  return peer_ ? detail::send_active(peer_of(*this), peer_of(*this).send_queue(), id, header, payload, priority_)
               : empty();
}

[[gnu::flatten]] Future<void> Endpoint::put_buffer(const ConstBuffer& local, const RemoteSlice& remote,
                                                   const Signal& signal, Completion completion) const {
  return move_slice(*this, Direction::write, signal, completion, local, remote);
}

Future<void> Endpoint::put(std::span<const Element> elements, const Signal& signal, Completion completion) const {
  return rma_on(*this, Direction::write, signal, completion, elements);
}

Future<void> Endpoint::put(std::span<const PagePair> pairs, const Signal& signal, Completion completion) const {
  return rma_on(*this, Direction::write, signal, completion, pairs);
}

Future<void> Endpoint::put(const Pages& local, const RemotePages& remote, const Signal& signal,
                           Completion completion) const {
  return rma_on(*this, Direction::write, signal, completion, local, remote);
}

[[gnu::flatten]] Future<void> Endpoint::read_buffer(const MutableBuffer& local, const RemoteSlice& remote,
                                                    const Signal& signal) const {
  return move_slice(*this, Direction::read, signal, {}, local, remote);
}

Future<void> Endpoint::read(std::span<const Element> elements, const Signal& signal) const {
  return rma_on(*this, Direction::read, signal, {}, elements);
}

Future<void> Endpoint::read(std::span<const PagePair> pairs, const Signal& signal) const {
  return rma_on(*this, Direction::read, signal, {}, pairs);
}

Future<void> Endpoint::read(const Pages& local, const RemotePages& remote, const Signal& signal) const {
  return rma_on(*this, Direction::read, signal, {}, local, remote);
}

Future<void> Endpoint::notify(ConstBuffer bytes, Completion completion) const {
  if (!peer_) return empty();
  if (completion == Completion::source_reusable && detail::try_notify_now(peer_of(*this), peer_of(*this).rma(), bytes))
    return Future<void>{std::in_place};
  const Signal note = Signal::note(bytes);
  return detail::start_rma({peer_of(*this), peer_of(*this).rma(), Direction::write, note, completion, priority_, true},
                           std::span<const Element>{});
}

Future<std::uint64_t> Endpoint::fetch_add(const RemoteSlice& word, std::uint64_t amount) const {
  return atomic_on(*this, word, {AtomicKind::add, amount, 0});
}

Future<std::uint64_t> Endpoint::swap(const RemoteSlice& word, std::uint64_t value) const {
  return atomic_on(*this, word, {AtomicKind::swap, value, 0});
}

Future<std::uint64_t> Endpoint::compare_swap(const RemoteSlice& word, std::uint64_t expected,
                                             std::uint64_t desired) const {
  return atomic_on(*this, word, {AtomicKind::compare_swap, desired, expected});
}

Future<void> Endpoint::flush() const { return peer_ ? detail::flush(peer_of(*this), peer_of(*this).rma()) : empty(); }
Future<void> Endpoint::close() const { return peer_ ? peer_of(*this).lifecycle().close_and_wait() : empty(); }
Future<void> Endpoint::closed() const { return peer_ ? peer_of(*this).lifecycle().closed() : empty(); }

std::string Endpoint::name() const { return peer_ ? peer_of(*this).name : ""; }
std::string Endpoint::peer_name() const { return peer_ ? peer_of(*this).worker_name() : ""; }
bool Endpoint::alive() const noexcept { return peer_ && peer_of(*this).lifecycle().outcome() == nullptr; }

std::string Endpoint::explain() const {
  std::string text = "an empty endpoint\n";
  if (peer_) peer_of(*this).worker().inspect([&] { text = peer_of(*this).explain(); });
  return text;
}

Metrics Endpoint::metrics() const {
  Metrics metrics;
  if (peer_) peer_of(*this).worker().inspect([&] { metrics = peer_of(*this).snapshot(); });
  return metrics;
}

}  // namespace weft
