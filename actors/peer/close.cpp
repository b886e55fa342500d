// An operation that waits until a connection is gone, and may start its close first.
#include "actors/peer/close.hpp"

#include "engine/runtime/operation.hpp"

namespace weft::detail {
namespace {

class CloseOperation final : public Operation<void>, CloseWaiter {
 public:
  CloseOperation(PeerServices& peer, Lifecycle& lifecycle, bool starts_close) noexcept
      : Operation(peer.executor), peer_(peer), lifecycle_(lifecycle), starts_close_(starts_close) {}

 private:
  void start() override {
    if (starts_close_) lifecycle_.close();
    lifecycle_.wait_until_gone(*this);
  }
  void stop(Errc reason) override {
    if (starts_close_) return lifecycle_.cut(stopped(reason, "The connection was cut."));
    unlink();
    on_gone(stopped(reason));
  }
  void on_gone(const Error& outcome) override { outcome ? finish_with(error(outcome)) : finish(); }
  [[nodiscard]] std::string describe() const override {
    return concat(starts_close_ ? "close of " : "connection to ", peer_.name);
  }

  PeerServices& peer_;
  Lifecycle& lifecycle_;
  bool starts_close_;
};

}  // namespace

Future<void> close(PeerServices& peer, Lifecycle& lifecycle) {
  return launch<CloseOperation>(peer.executor, peer, lifecycle, true);
}

Future<void> closed(PeerServices& peer, Lifecycle& lifecycle) {
  const Executor::Entry entry{peer.executor};
  // Another thread need not wait for a turn of the worker to learn of an end that is known.
  const Error* outcome = entry ? nullptr : lifecycle.outcome();
  if (outcome == nullptr) return launch<CloseOperation>(entry, peer, lifecycle, false);
  if (!*outcome) return Future<void>{std::in_place};
  return Future<void>{make_error(code_of(*outcome), "connection to ", peer.name, ": ", outcome->message())};
}

}  // namespace weft::detail
