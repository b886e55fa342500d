// What a block server and its clients say to each other.
//
// A client sends a Hello and gets a Welcome. From then on each Request gets one Reply, both as active messages, in any
// order. The data is in neither: the server fetches it from the client's memory, or puts it there, with one list.
#pragma once

#include <weft/weft.hpp>

#include <cstdint>
#include <cstring>
#include <optional>

namespace weft::apps::block {

inline constexpr Tag hello_tag{1};
inline constexpr Tag welcome_tag{2};
inline constexpr std::uint16_t request_message = 1;
inline constexpr std::uint16_t reply_message = 2;

inline constexpr std::uint64_t max_depth = 256;
inline constexpr std::uint64_t max_extents = 256;
inline constexpr std::uint64_t max_bytes_in_flight = std::uint64_t{64} << 20;

/// The key of the client's memory follows.
struct Hello {
  std::uint64_t depth;         ///< The most requests that the client will have unanswered,
  std::uint64_t request_size;  ///< and the most bytes in each.
};

/// If `session` is 0, the client is turned away, and the reason follows.
struct Welcome {
  std::uint64_t session;
  std::uint64_t disk_size;
};

enum class Operation : std::uint64_t { read, write };

/// A header. The payload is the extents.
struct Request {
  std::uint64_t session;
  std::uint64_t id;
  Operation operation;
};

struct Extent {
  std::uint64_t disk_offset;
  std::uint64_t memory_offset;
  std::uint64_t size;
};

/// A header. The payload is empty on success, and otherwise says what went wrong.
struct Reply {
  std::uint64_t id;
};

/// The record that `bytes` begin with, if they are enough.
template <class Record>
std::optional<Record> leading(std::span<const std::byte> bytes) {
  if (bytes.size() < sizeof(Record)) return std::nullopt;
  Record record{};
  std::memcpy(&record, bytes.data(), sizeof record);
  return record;
}

template <class Record>
std::string joined(const Record& record, std::string_view rest) {
  return std::string{reinterpret_cast<const char*>(&record), sizeof record}.append(rest);
}

inline std::string as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

}  // namespace weft::apps::block
