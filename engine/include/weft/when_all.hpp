// One future for many. It waits for every operation, also after one has failed, and then reports the first failure in
// argument order. Cancelling it, or giving it a deadline, reaches them all.
#pragma once

#include <weft/future.hpp>

#include <tuple>
#include <vector>

namespace weft {
namespace detail {

/// Completes when all the states added to it have.
class Join final : public State<void>, Continuation {
 public:
  void add(StateBase* state) {
    if (state != nullptr && (!state->ready() || state->failure)) parts_.emplace_back(state);
  }
  Future<void> start();

 private:
  void interrupt(Errc reason, Clock::time_point when) override;
  Executor* driver() noexcept override;
  void resume() noexcept override;

  std::vector<Ref<StateBase>, PoolAllocator<Ref<StateBase>>> parts_;
  std::atomic<std::size_t> next_{0};
  std::atomic<std::size_t> turn_{0};
};

/// Whether moving and destroying such a value runs none of the program's code. A type may also say so itself.
template <class T>
inline constexpr bool is_inert = std::is_trivially_copyable_v<Stored<T>>;

}  // namespace detail

/// Gives the values in order, or nothing for `Future<void>`.
template <class T>
Future<std::conditional_t<std::is_void_v<T>, void, std::vector<detail::Stored<T>>>> when_all(
    std::vector<Future<T>> futures) {
  auto* join = new detail::Join;
  for (const Future<T>& future : futures) join->add(future.detail_state());
  co_await detail::anywhere(join->start(), detail::is_inert<T>);
  if constexpr (std::is_void_v<T>) {
    for (Future<T>& future : futures) future.get();
  } else {
    std::vector<T> values;
    values.reserve(futures.size());
    for (Future<T>& future : futures) values.push_back(future.get());
    co_return values;
  }
}

/// Gives a tuple of the values, with `std::monostate` for a `Future<void>`; or nothing if all are `Future<void>`.
template <class... T>
Future<std::conditional_t<(std::is_void_v<T> && ...), void, std::tuple<detail::Stored<T>...>>> when_all(
    Future<T>... futures) {
  auto* join = new detail::Join;
  (join->add(futures.detail_state()), ...);
  co_await detail::anywhere(join->start(), (detail::is_inert<T> && ...));
  if constexpr ((std::is_void_v<T> && ...)) {
    (futures.get(), ...);
  } else {
    co_return std::tuple<detail::Stored<T>...>{std::move(*futures.result())...};
  }
}

}  // namespace weft
