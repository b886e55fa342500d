// The worker: one actor on one thread, which owns connections and matches what arrives on them.
#pragma once

#include <weft/context.hpp>
#include <weft/message.hpp>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

namespace weft {
namespace detail {
class WorkerCore;
class ListenerCore;
}  // namespace detail

/// Which thread runs a worker, and so its continuations and handlers.
enum class Mode : std::uint8_t {
  threaded,        ///< The worker owns a thread. A caller may do its work, but never runs continuations or handlers.
  inline_progress  ///< It runs only while a thread calls `progress()` or waits on a future.
};

/// What the loss of a peer does to the waits that name none: a receive or claim from any source, `next_note` and
/// `wait_counter`. They fail with `Errc::peer_lost` and the peer's name. If none of a kind is waiting, the next that
/// would have to wait fails instead, and those after it wait again. A peer that closes is not lost.
enum class OnPeerLoss : std::uint8_t {
  /// They fail once the worker has no peer left after a loss, unless it is accepting or connecting, or has an
  /// `on_peer_down` handler. With no listener either, the last peer's close fails them too, with `Errc::closed`.
  fail_if_last,
  fail_always,  ///< They fail once for each peer that is lost.
  keep_waiting
};

/// What may differ between the workers of one context.
struct WorkerOptions {
  Mode mode = Mode::threaded;
  /// Pins a threaded worker's thread.
  std::optional<int> cpu = std::nullopt;
  /// How long to poll without work before sleeping, in place of `WEFT_SPIN`. `max()` never sleeps, unless a
  /// caller has borrowed the worker.
  std::optional<std::chrono::nanoseconds> spin = std::nullopt;
  /// What peers see as `Endpoint::peer_name`: up to 255 bytes of UTF-8 with no control characters.
  /// If it is empty, Weft makes a unique one of the host's name, the process id and a random number.
  std::string name{};
  OnPeerLoss on_peer_loss = OnPeerLoss::fail_if_last;
};

/// A listening socket. Peers connect whether or not `accept` is waiting, and their messages can be received at once.
/// It listens until `close` or the end of its worker, also without a handle. Dropping the last one only fails the
/// accepts that wait, and lets the worker's next `listen` on that address and port take it over.
class Listener {
 public:
  Listener() = default;

  /// The next peer, in the order that they connected.
  Future<Endpoint> accept() const;
  /// Frees the port, and closes the endpoints that nobody accepted or holds. Its tcp peers can no longer dial a lost
  /// path again.
  void close() const;
  /// The `host:port` for peers to connect to, with the port that was picked. For a listener on all addresses, the host
  /// is the address of the first interface in `WEFT_NET_DEVICES`, or else of the one with the default route.
  [[nodiscard]] std::string address() const;
  [[nodiscard]] std::uint16_t port() const;

 private:
  friend detail::Internals;
  std::shared_ptr<detail::ListenerCore> core_;
};

/// Owns connections, and matches what arrives on them.
///
/// Threading: any thread may call. A call from the worker's own thread starts before it returns, and any other may wait
///            in the worker's mailbox. A caller borrows a threaded worker that sleeps or that it waits for, until 0.5
///            ms after its last call at most. An inline worker belongs to the thread that drove it last, and at first
///            to the one that made it. A thread takes it over by calling `progress()` or waiting on one of its futures,
///            unless the owner is inside it at that moment.
/// Lifetime:  destroying it fails its unfinished operations with `Errc::closed` and ends its connections; sends that
///            had completed still arrive. Its endpoints, listeners and futures may outlive it.
class Worker {
 public:
  explicit Worker(const Context& context, const WorkerOptions& options = {});
  Worker(const Context& context, Mode mode) : Worker(context, WorkerOptions{.mode = mode}) {}
  Worker(Worker&&) noexcept = default;
  Worker& operator=(Worker&& other) noexcept;
  ~Worker();

  /// Listens on `host:port`, `[ipv6]:port`, or `:port` for loopback. Port 0 picks one. Throws `weft::Exception`.
  /// On any address, other hosts and users get in only with a secret or certificates, or under WEFT_ALLOW=anyone.
  [[nodiscard]] Listener listen(std::string_view address = "127.0.0.1:0") const;
  /// Connects to a listener, this worker's own included, and finds the lanes that reach it.
  Future<Endpoint> connect(std::string_view address) const;
  /// The same for a listener that has `secret`, in place of this context's own secret or certificates. So each process
  /// can draw a secret, and hand it out with its address. The call takes as long as a secret does in a `Context`.
  Future<Endpoint> connect(std::string_view address, std::string_view secret) const;
  /// The same for the worker that made `metadata`. Fails with `Errc::wrong_peer` if another one listens there now.
  Future<Endpoint> connect(const Metadata& metadata) const;

  [[nodiscard]] std::string name() const;
  /// One blob for `Context::import_metadata`, with this worker's name, the listener's address, keys of this context
  /// and any `data` of the caller's. Send it by any means. It keeps nothing alive. Throws `weft::Exception`.
  [[nodiscard]] std::vector<std::byte> metadata(const Listener& listener, const NamedKeys& keys = {},
                                                ConstBuffer data = {}) const;
  /// The same with the `host:port` that peers must use in place of the listener's own, as behind a NAT.
  [[nodiscard]] std::vector<std::byte> metadata(std::string_view address, const NamedKeys& keys = {},
                                                ConstBuffer data = {}) const;

  /// Receives the first message that fits `match`. Messages from one endpoint match in the order sent, and the earliest
  /// posted receive that fits wins. A message larger than `buffer` fills it and fails with `Errc::truncated`.
  /// If a cancel takes effect, the message stays for the next receive.
  Future<Message> receive(const Match& match, MutableBuffer buffer) const { return receive_buffer(match, buffer); }
  /// The same, into memory that Weft allocates, up to `WEFT_MAX_ALLOCATED_MESSAGE`.
  Future<OwnedMessage> receive(const Match& match) const;
  /// Receives a claimed message. After an argument error the claim is still the caller's.
  Future<Message> receive(Claim&& claim, MutableBuffer buffer) const;

  /// Describes the message that a receive would take now, if there is one, and leaves it. Does not wait for one.
  Future<std::optional<Message>> probe(const Match& match) const;
  /// Waits and matches as a receive does, but leaves the payload until the caller has found room for it.
  Future<Claim> claim(const Match& match) const;

  /// Sets the handler for active messages with this id, or removes it. It is called with the whole payload.
  /// A handler runs on the worker's thread. It may post operations, but waiting for a future there throws
  /// `Errc::would_deadlock`: use `then`, or start a coroutine. What it throws is logged, and the worker goes on.
  void on_active_message(std::uint16_t id, std::function<void(const ActiveMessage&)> handler) const;
  /// The same, but called as soon as the header is here, so that the payload can land in the handler's own memory.
  void on_active_header(std::uint16_t id, std::function<void(std::span<const std::byte> header, Claim)> handler) const;

  /// Sets the handler for peers that go down, or removes it. It is called once for each endpoint, accepted or not, that
  /// is lost or that the peer closes (then with `Errc::closed`), after the operations that waited for it have failed
  /// and the handlers of its active messages have run. It runs as those do. Set it before connecting or listening:
  /// earlier losses are not told.
  void on_peer_down(std::function<void(const Endpoint&, const Error& cause)> handler) const;

  /// The next note from `source`, or from any peer.
  Future<Note> next_note(const Endpoint& source = {}) const;
  /// Completes, with the value seen, when signals or atomics have brought an aligned 8-byte counter to `target` or
  /// more. The counter lies in a region of this worker's context. A plain store to it does not wake the worker.
  /// With a `source`, the wait fails if that connection ends first.
  Future<std::uint64_t> wait_counter(const Slice& counter, std::uint64_t target, const Endpoint& source = {}) const;

  /// Calls `function` on the worker's thread, where posting skips the mailbox. It may be a coroutine.
  template <class Function>
  auto run(Function function) const {
    Future<void> turn = prepare_turn();
    detail::StateBase* state = turn.detail_state();
    auto outcome = turn.then(std::move(function));
    request_turn(state);
    return outcome;
  }

  /// Drives an inline worker once without blocking, and says whether there was work. Does nothing on a threaded one.
  bool progress() const;  // NOLINT(modernize-use-nodiscard)
  /// The same, but waits up to `timeout` for work: it spins, then sleeps.
  bool progress(std::chrono::nanoseconds timeout) const;  // NOLINT(modernize-use-nodiscard)
  /// For an event loop of your own: a descriptor that is readable when an inline worker needs `progress()`. It belongs
  /// to the worker, and is never read. Throws `weft::Exception`.
  [[nodiscard]] int descriptor() const;
  /// Call this last before each sleep on that descriptor. It may run continuations, as `progress()` does.
  void arm() const;

  /// The sum over all its endpoints, closed ones too, so that totals never fall. Asking drives no inline worker.
  [[nodiscard]] Metrics metrics() const;

 private:
  friend detail::Internals;
  // By reference, as in `Endpoint`.
  [[nodiscard]] Future<Message> receive_buffer(const Match& match, const MutableBuffer& buffer) const;
  [[nodiscard]] Future<void> prepare_turn() const;
  static void request_turn(detail::StateBase* state);

  std::shared_ptr<detail::WorkerCore> core_;
};

}  // namespace weft
