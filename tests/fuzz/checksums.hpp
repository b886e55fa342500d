// Checksums guard against damage alone, so a fuzzer has to get past them to reach the fields.
#pragma once

#include <algorithm>

#include "engine/memory/key.hpp"
#include "fuzz/target.hpp"

namespace weft::fuzz {

/// Sets the last four bytes to the checksum of those before.
inline void mend_checksum(std::span<std::byte> bytes) {
  if (bytes.size() < sizeof(std::uint32_t)) return;
  const std::size_t covered = bytes.size() - sizeof(std::uint32_t);
  detail::put_bytes(&bytes[covered], detail::bytes_of(detail::checksum(bytes.first(covered))));
}

/// Mends each key that lies in `bytes`, and then the whole.
inline void mend_checksums(std::span<std::byte> bytes) {
  const Key sample = detail::encode_key({});
  const detail::Bytes mark = detail::Bytes{sample}.first(3);
  for (std::span rest = bytes; rest.size() >= sample.size(); rest = rest.subspan(1)) {
    if (std::ranges::equal(rest.first(mark.size()), mark)) mend_checksum(rest.first(sample.size()));
  }
  mend_checksum(bytes);
}

}  // namespace weft::fuzz
