// One connection to a block server, driven by the thread that uses it.
#pragma once

#include <deque>
#include <string>

#include "block/protocol.hpp"

namespace weft::apps::block {

class Client {
 public:
  struct Answer {
    std::uint64_t id;
    std::string error;  ///< Empty on success. A write is then on disk, and a read's data in `memory()`.
  };

  /// Throws if there is no server, or it says no.
  Client(const Context& context, const std::string& address, std::uint64_t depth, std::uint64_t request_size);
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;

  [[nodiscard]] std::uint64_t disk_size() const { return welcome_.disk_size; }
  /// `depth * request_size` bytes, which extents refer to.
  [[nodiscard]] std::span<std::byte> memory() const { return memory_.bytes(); }

  void submit(std::uint64_t id, Operation operation, std::span<const Extent> extents) const;
  /// The next answer, unless `patience` runs out first. Throws if the server has gone.
  std::optional<Answer> next(std::chrono::nanoseconds patience);

 private:
  std::deque<Answer> answers_;
  Region memory_;
  Worker worker_;
  Endpoint server_;
  Future<> closed_;
  Welcome welcome_{};
};

}  // namespace weft::apps::block
