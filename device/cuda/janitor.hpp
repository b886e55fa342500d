// Closes mappings of peers' GPU memory, when that can do no harm.
//
// Closing waits for every running kernel, and holds up all other CUDA calls of the process meanwhile. So it happens on
// a thread of its own, and not while a kernel could be waiting for Weft, which is while any handle for kernels exists.
#pragma once

#include <weft/detail/pooled.hpp>

#include <functional>

namespace weft::detail::cuda {

class Janitor {
 public:
  /// Keeps the janitor from starting. Making one waits for what it has begun.
  class Ban : Immovable {
   public:
    Ban();
    ~Ban();
  };

  [[nodiscard]] static bool is_banned();
  static void add(std::function<void()> chore);
  /// Waits until the chores are done, unless they are banned.
  static void await();
};

}  // namespace weft::detail::cuda
