// How the protocols get onto their worker.
#pragma once

#include "engine/runtime/executor.hpp"

namespace weft::detail {

/// An immediate path is a template on the guard that its caller holds. It is tried under an `Executor::FastEntry`
/// first, where it declines all that is unusual, and then under an `Executor::Entry`. Compiled without the unusual, the
/// smallest sends, receives and copies are a quarter faster.
template <class Guard>
inline constexpr bool is_fast_entry = std::is_same_v<Guard, Executor::FastEntry>;

/// Runs `function` without waiting for it, in order with this thread's operations. If the worker is gone, `function` is
/// only destroyed.
template <class Function>
void run_on_worker(Executor& executor, Function function) {
  struct Call final : Task, Pooled {
    explicit Call(Function&& body) noexcept : function(std::move(body)) {}
    void run() noexcept override {
      function();
      delete this;
    }
    void reject() noexcept override { delete this; }
    Function function;
  };
  executor.submit(*new Call{std::move(function)});
}

}  // namespace weft::detail
