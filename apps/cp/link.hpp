// The connection of one copy, and the letters that its two sides exchange beside the data.
#pragma once

#include <weft/weft.hpp>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "common/stop.hpp"

namespace weft::apps::cp {

inline constexpr Tag letter_tag{1};
inline constexpr Tag chunk_tag{2};
inline constexpr Tag failure_tag{3};

/// Numbers and texts, which are taken in the order that they were added. Taking more than there is throws.
class Letter {
 public:
  Letter& add(std::uint64_t number);
  Letter& add(std::string_view text);
  std::uint64_t take_number();
  std::string take_text();

 private:
  friend class Link;
  std::string_view take(std::uint64_t size);
  /// With its checksum, and shared, since a send may outlast the wait for it.
  std::shared_ptr<const std::string> seal();

  std::string bytes_;
  std::size_t taken_ = 0;
};

/// Each wait ends, with an exception, if the peer goes or this process is asked to stop.
class Link {
 public:
  const Context& context;
  const Worker& worker;
  Endpoint peer;
  /// A wait also ends if the peer is stopped for this long. One that is only slow still answers when it is asked.
  std::optional<std::chrono::duration<double>> patience = {};

  template <class T>
  T await(Future<T> future) const {
    await_true([&] { return future.wait_for(stop_check_interval); });
    return future.get();
  }
  /// Letters carry a checksum, as the data does.
  void send(Letter letter) const;
  /// The same for a client's first letter, which may wait for its turn. Unless `quiet`, a long wait gets a line.
  void open_with(Letter letter, bool quiet) const;
  [[nodiscard]] Letter receive(std::optional<std::chrono::seconds> within = {}) const;

  /// Runs this side's part, and closes. If either side fails, both throw the cause.
  void converse(const std::function<void()>& part) const;

 private:
  void await_true(const std::function<bool()>& has_finished) const;
};

}  // namespace weft::apps::cp
