// Runs a function on a worker without waiting for it, in order with the calling thread's operations.
#pragma once

#include "engine/runtime/executor.hpp"

namespace weft::detail {

/// If the worker is gone, `function` is only destroyed.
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
