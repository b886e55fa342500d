// What one launch of the measuring kernel is told, and what it tells back.
#pragma once

#include <weft/device/arguments.hpp>

#include "perf/posting.hpp"

namespace weft::apps::perf {

/// The call that a kernel makes.
enum class Verb : std::uint8_t { put_single, put_multi, put_multi_partial, counter_inc };

enum class Turn : std::uint8_t {
  none,    ///< A stream.
  first,   ///< Posts, and then waits for the answer.
  second,  ///< Waits, and then answers.
};

/// The buffers are slots, and a slot has a place for each poster. Places are numbered through all the slots.
struct Job {
  /// The most flow-control windows that a poster can have in flight.
  static constexpr std::uint32_t max_requests = 32;

  Posting posting;
  Verb verb = Verb::put_single;
  Turn turn = Turn::none;
  std::uint64_t first = 0;  ///< The iterations are from here up to `end`.
  std::uint64_t end = 0;
  std::uint32_t requests = 1;

  std::uint32_t posters = 1;
  std::uint32_t slots = 1;
  std::uint32_t first_slot = 0;
  std::uint64_t slot_size = 0;
  std::uint64_t size = 0;  ///< For `put_single`: of the payload, and so of a place.

  device::List list;
  const device::List* lists = nullptr;  ///< For `put_multi`, which moves a list whole: one for each place.
  const device::Part* parts = nullptr;  ///< For `put_multi_partial`: `part_count` for each place.
  std::uint32_t part_count = 0;
  std::uint32_t counter_element = device::Counter::none;  ///< It has a word for each poster.
  device::Counters counters;                              ///< This side's words, in a ping-pong.
};

struct Progress {
  std::uint64_t iterations = 0;  ///< That the first poster has made so far. It stays short of the whole job.
  device::Status status = device::Status::pending;
};

}  // namespace weft::apps::perf
