// The yardstick: one TLS 1.3 stream over loopback with OpenSSL alone, and the cipher that Weft uses.
#pragma once

#include <cstddef>

namespace weft::bench {

inline constexpr std::size_t block_size = 1 << 20;
inline constexpr std::size_t blocks_in_a_round = 192;

/// Opens a connection from the child, and times one round over it. In GB/s.
/// With `is_batched`, each system call moves 256 KiB of records, and otherwise one record, as OpenSSL does by default.
double openssl_speed(bool is_batched);

}  // namespace weft::bench
