// One copy, as its sender and its receiver see it. Either may be the client.
//
//   client    Request           ->
//   sender    Manifest          ->   receiver: checks it, and that nothing is in the way
//                               <-   an empty letter
//                               <-   for a copy of many chunks, how many may be in flight
//             chunks            ->   each with the checksum of all data up to its end
//             an empty letter   ->   the source has not changed: sync and rename
//                               <-   where the copy is, and whether it replaced something
#pragma once

#include "cp/source.hpp"
#include "cp/target.hpp"

namespace weft::apps::cp {

/// A chunk is still in the core's cache when it is summed and when it is passed on.
inline constexpr std::size_t chunk_size = std::size_t{768} << 10;

struct Request {
  bool fetches = false;  ///< Whether the server sends.
  std::string path;      ///< In the served folder.
  Wishes wishes;

  [[nodiscard]] Letter to_letter() const;
  static Request from_letter(Letter letter);
};

/// Each gives a line that tells what was copied.
std::string send_copy(const Link& link, Source& source, bool quiet);
std::string receive_copy(const Link& link, Place place, Wishes wishes, bool quiet);

}  // namespace weft::apps::cp
