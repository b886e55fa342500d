// One end of a connection, which a test drives in the same words whether it is in this process or in another.
#pragma once

#include "gpu/support/allocation.hpp"
#include "processes/party.hpp"
#include "support/freeze.hpp"
#include "support/scratch_folder.hpp"

#include <cstring>
#include <optional>

namespace weft::test {

/// Names an allocation of one end.
struct Block {
  std::size_t index = 0;
  std::size_t size = 0;
  Kind kind = Kind::heap;
};

/// A base of `Party`, so that it outlives the worker.
struct Holdings {
  std::deque<Allocation> allocations;
  std::deque<Region> regions;
  Grant grant;
};

/// The state of an end, in the process where it lives.
struct Party : Holdings, Side {
  using Side::Side;
  Allocation& operator[](Block block) { return allocations.at(block.index); }
  void destroy_worker() { worker = Worker{context, Mode::inline_progress}; }

  /// Each gives the operation's place in `started`. A message stands for its size, and a note for its id.
  std::size_t keep(Future<std::uint64_t> future);
  std::size_t keep(Future<void> future);
  std::size_t keep(Future<Message> future);
  std::size_t keep(Future<Note> future);

  Listener listener;
  std::deque<Future<std::uint64_t>> started;
};

enum class Place : std::uint8_t { same_process, other_process, process_without_driver };

class End;
/// An operation that an end has started.
struct Started {
  End* end;
  std::size_t index;
};

class End {
 public:
  /// In another process the worker is always threaded.
  End(Place place, const Settings& settings, Mode mode);
  End(const End&) = delete;
  End& operator=(const End&) = delete;
  ~End();

  /// The next end in another process gets a new one, which has loaded no kernels.
  static void end_spare_process();

  /// Only in this process.
  Party& party() { return *party_; }

  /// Calls `function(party)` where the end lives, and passes on what it returns or throws. It travels as bytes, so it
  /// may capture only plain values, and no pointers. It returns such a value, a string, `Bytes`, or nothing.
  template <class Function>
  auto run(Function function) {
    using Value = std::invoke_result_t<Function, Party&>;
    static_assert(std::is_trivially_copy_constructible_v<Function>);
    if (party_) return function(*party_);
    const Call call = [](Party& party, const void* bytes) {
      const Function& copy = *static_cast<const Function*>(bytes);
      if constexpr (std::is_void_v<Value>) {
        copy(party);
        return std::string{};
      } else {
        return pack(copy(party));
      }
    };
    return unpack<Value>(call_child(call, &function, sizeof function));
  }
  /// The same, for a function that returns a future.
  template <class Function>
  Started start(Function function) {
    return {this, run([function](Party& party) { return party.keep(function(party)); })};
  }

  /// New memory that holds the pattern for `seed`, or zeroes for 0.
  Block make(Kind kind, std::size_t size, std::uint64_t seed = 0, int gpu = 0);
  void refill(Block block, std::uint64_t seed);
  Bytes contents(Block block);
  std::uint64_t word(Block block, std::size_t offset = 0);
  Key key(Block block);
  void discard(Block block);

  /// Its worker handles nothing until `resume`.
  void pause();
  void resume();
  /// Only in another process.
  void kill();
  [[nodiscard]] pid_t pid() const { return child_->pid(); }
  [[nodiscard]] bool is_alive() const { return party_ || child_ != nullptr; }

  using Call = std::string (*)(Party&, const void* function);

 private:
  template <class Value>
  static std::string pack(const Value& value) {
    if constexpr (std::is_trivially_copyable_v<Value>) {
      return {reinterpret_cast<const char*>(&value), sizeof value};
    } else {
      return {reinterpret_cast<const char*>(value.data()), value.size()};
    }
  }
  template <class Value>
  static Value unpack([[maybe_unused]] const std::string& bytes) {
    if constexpr (!std::is_void_v<Value>) {
      Value value{};
      if constexpr (std::is_trivially_copyable_v<Value>) {
        std::memcpy(static_cast<void*>(&value), bytes.data(), sizeof value);
      } else {
        value.resize(bytes.size());
        std::memcpy(value.data(), bytes.data(), bytes.size());
      }
      return value;
    }
  }
  std::string call_child(Call call, const void* function, std::size_t size);

  std::optional<Party> party_;
  std::optional<Freeze> freeze_;
  std::optional<ScratchFolder> broken_driver_;
  std::unique_ptr<Child> child_;
};

}  // namespace weft::test
