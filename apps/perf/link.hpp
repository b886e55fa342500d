// One side of one pair: a worker, its peer, and ways to wait that end when the peer does.
#pragma once

#include <weft/weft.hpp>

#include <optional>
#include <string>

#include "perf/plan.hpp"

namespace weft::apps::perf {

enum class Role : std::uint8_t { client, server };
constexpr Role other_side(Role role) { return role == Role::client ? Role::server : Role::client; }

class Link {
 public:
  /// The longest that a wait goes without looking whether the peer is still there.
  static constexpr std::chrono::milliseconds patience{100};

  Link(const Context& context, const Plan& plan, Role role, std::optional<int> cpu);

  /// Makes the calling thread the one that drives an inline worker, and pins it if it does the work.
  void take_over() const;
  void attach(Endpoint peer);
  void close();

  [[nodiscard]] Role role() const { return role_; }
  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] const Worker& worker() const { return worker_; }
  [[nodiscard]] const Endpoint& peer() const { return peer_; }

  /// Trades a text with the peer. The client speaks first, so when it returns the server has got this far too.
  [[nodiscard]] std::string exchange(const std::string& text) const;
  /// Trades faults, and throws on both sides if either has one.
  void agree(const std::string& fault) const;

  void throw_if_gone() {
    if (closed_.ready()) [[unlikely]] {
      report_gone();
    }
  }

  /// One turn of a wait for something that has no future.
  void idle() {
    throw_if_gone();
    if (threaded_ || sleep_) {
      rest();
    } else {
      worker_.progress();
    }
  }

  /// One turn of a wait for something that cannot wake the worker, such as a kernel.
  void poll() const;

  /// For a future that is tied to no peer, and so would outlast this one.
  template <class T>
  T wait(Future<T> future) {
    while (!future.wait_for(patience)) throw_if_gone();
    return future.get();
  }

 private:
  [[noreturn]] void report_gone();
  void rest() const;

  Role role_;
  bool threaded_;
  bool sleep_;
  std::optional<int> cpu_;
  Context context_;
  Worker worker_;
  Endpoint peer_;
  Future<void> closed_;
};

}  // namespace weft::apps::perf
