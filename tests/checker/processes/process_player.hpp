// A node of the checker as a child process.
#pragma once

#include "checker/player.hpp"
#include "processes/child.hpp"

#include <cstring>

namespace weft::checker {

using MemoryMaker = std::unique_ptr<Memory> (*)(const Context& context, MemoryKind kind, std::size_t size);
/// Stops this process, in place of a plain signal.
using Stopper = void (*)();

/// Plays one part after another. Each starts with a `Part`, settings, a mode and the owner's address, and is answered
/// with the address that it listens on, if any. Orders and reports follow. An empty text ends it, and is echoed.
void play_parts(const test::Channel& parent, MemoryMaker make_memory = host_memory, Stopper stopper = nullptr);

template <class Plain>
void tell_plain(const test::Channel& channel, const Plain& value) {
  static_assert(std::is_trivially_copyable_v<Plain>);
  channel.tell({reinterpret_cast<const char*>(&value), sizeof value});
}

template <class Plain>
Plain plain_from(const std::string& text) {
  if (text.size() != sizeof(Plain)) throw std::runtime_error{"the other process is out of step"};
  Plain value;
  std::memcpy(static_cast<void*>(&value), text.data(), sizeof value);
  return value;
}

}  // namespace weft::checker
