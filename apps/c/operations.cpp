// The C API's operations.
#include "handles.hpp"

namespace weft::c {
namespace {

const Endpoint& peer_of(const weft_endpoint* endpoint) { return *required(endpoint, "the endpoint"); }
Endpoint any_or(const weft_endpoint* source) { return source != nullptr ? Endpoint{*source} : Endpoint{}; }

RemoteSlice slice_of(const weft_remote* remote, std::size_t offset, std::size_t size = sizeof(std::uint64_t)) {
  return required(remote, "the remote region")->slice(offset, size);
}

Signal signal_of(const weft_signal* signal) {
  if (signal == nullptr) return {};
  const bool has_note = signal->note != nullptr || signal->note_size != 0;
  if (has_note && signal->counter != nullptr) refuse("the signal has both a note and a counter");
  if (has_note) return Signal::note({required(signal->note, "the signal's note"), signal->note_size});
  return Signal::add(
      required(signal->counter, "the signal has no note, and its counter")->slice(signal->counter_offset, 8),
      signal->amount);
}

/// Calls `start` with the endpoint at the priority that the flags ask for, and the completion.
template <class Start>
weft_future* transfer(const weft_endpoint* endpoint, std::uint32_t flags, Start start) noexcept {
  return started([&] {
    const Completion completion =
        (flags & WEFT_VISIBLE) != 0 ? Completion::visible_at_target : Completion::source_reusable;
    const std::uint32_t priority = flags & ~std::uint32_t{WEFT_VISIBLE};
    if (priority == 0) return start(peer_of(endpoint), completion);
    if (priority != WEFT_URGENT && priority != WEFT_BACKGROUND)
      refuse("the flags " + std::to_string(flags) + " have an unknown bit, or two priorities");
    return start(peer_of(endpoint).with_priority(priority == WEFT_URGENT ? Priority::urgent : Priority::background),
                 completion);
  });
}

std::vector<Element> list_of(const weft_region* local, const weft_remote* remote, const weft_piece* pieces,
                             std::size_t count) {
  std::vector<Element> list;
  list.reserve(count);
  for (const weft_piece& piece : std::span{count != 0 ? required(pieces, "the list") : pieces, count}) {
    list.emplace_back(required(local, "the local region")->slice(piece.local_offset, piece.size),
                      slice_of(remote, piece.remote_offset, piece.size));
  }
  return list;
}

}  // namespace
}  // namespace weft::c

using namespace weft;
using namespace weft::c;

weft_future* weft_accept(const weft_listener* listener) {
  return started([&] { return required(listener, "the listener")->accept(); });
}
weft_future* weft_connect(const weft_worker* worker, const char* address) {
  return started([&] { return required(worker, "the worker")->connect(required(address, "the address")); });
}
weft_future* weft_flush(const weft_endpoint* endpoint) {
  return started([&] { return peer_of(endpoint).flush(); });
}
weft_future* weft_close(const weft_endpoint* endpoint) {
  return started([&] { return peer_of(endpoint).close(); });
}
weft_future* weft_closed(const weft_endpoint* endpoint) {
  return started([&] { return peer_of(endpoint).closed(); });
}

weft_future* weft_send(const weft_endpoint* endpoint, uint64_t tag, const void* data, size_t size) {
  return started([&] { return peer_of(endpoint).send(Tag{tag}, {data, size}); });
}
weft_future* weft_receive(const weft_worker* worker, const weft_endpoint* source, uint64_t tag, uint64_t mask,
                          void* data, size_t size) {
  return started([&] {
    return required(worker, "the worker")->receive(Match{Tag{tag}, mask}.from(any_or(source)), {data, size});
  });
}

weft_future* weft_put(const weft_endpoint* endpoint, const void* data, size_t size, const weft_remote* remote,
                      size_t offset, const weft_signal* signal, uint32_t flags) {
  return transfer(endpoint, flags, [&](const Endpoint& peer, Completion completion) {
    return peer.put(ConstBuffer{data, size}, slice_of(remote, offset, size), signal_of(signal), completion);
  });
}
weft_future* weft_read(const weft_endpoint* endpoint, void* data, size_t size, const weft_remote* remote, size_t offset,
                       const weft_signal* signal, uint32_t flags) {
  return transfer(endpoint, flags, [&](const Endpoint& peer, Completion /*always_visible*/) {
    return peer.read(MutableBuffer{data, size}, slice_of(remote, offset, size), signal_of(signal));
  });
}
weft_future* weft_put_list(const weft_endpoint* endpoint, const weft_region* local, const weft_remote* remote,
                           const weft_piece* pieces, size_t count, const weft_signal* signal, uint32_t flags) {
  return transfer(endpoint, flags, [&](const Endpoint& peer, Completion completion) {
    return peer.put(list_of(local, remote, pieces, count), signal_of(signal), completion);
  });
}
weft_future* weft_read_list(const weft_endpoint* endpoint, const weft_region* local, const weft_remote* remote,
                            const weft_piece* pieces, size_t count, const weft_signal* signal, uint32_t flags) {
  return transfer(endpoint, flags, [&](const Endpoint& peer, Completion /*always_visible*/) {
    return peer.read(list_of(local, remote, pieces, count), signal_of(signal));
  });
}

weft_future* weft_notify(const weft_endpoint* endpoint, const void* note, size_t size) {
  return started([&] { return peer_of(endpoint).notify(ConstBuffer{note, size}); });
}
weft_future* weft_next_note(const weft_worker* worker, const weft_endpoint* source) {
  return started([&] { return required(worker, "the worker")->next_note(any_or(source)); });
}
weft_future* weft_wait_counter(const weft_worker* worker, const weft_endpoint* source, const weft_region* region,
                               size_t offset, uint64_t target) {
  return started([&] {
    return required(worker, "the worker")
        ->wait_counter(required(region, "the region")->slice(offset, sizeof target), target, any_or(source));
  });
}

weft_future* weft_fetch_add(const weft_endpoint* endpoint, const weft_remote* remote, size_t offset, uint64_t amount) {
  return started([&] { return peer_of(endpoint).fetch_add(slice_of(remote, offset), amount); });
}
weft_future* weft_swap(const weft_endpoint* endpoint, const weft_remote* remote, size_t offset, uint64_t value) {
  return started([&] { return peer_of(endpoint).swap(slice_of(remote, offset), value); });
}
weft_future* weft_compare_swap(const weft_endpoint* endpoint, const weft_remote* remote, size_t offset,
                               uint64_t expected, uint64_t desired) {
  return started([&] { return peer_of(endpoint).compare_swap(slice_of(remote, offset), expected, desired); });
}
