// CRC-32C, the checksum of iSCSI and of object stores, which processors have an instruction for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace weft::apps::cp {

/// `so_far` is the checksum of what came before `bytes`.
std::uint32_t crc32c(std::span<const std::byte> bytes, std::uint32_t so_far = 0);
/// The same without the instruction, and far slower.
std::uint32_t portable_crc32c(std::span<const std::byte> bytes, std::uint32_t so_far = 0);

}  // namespace weft::apps::cp
