// A page table as bytes, which a peer imports.
#pragma once

#include "engine/pages/table_state.hpp"

namespace weft::detail {

/// `keys` stand for the table's regions, which are not looked at.
std::vector<std::byte> encode_table(const TableState& table, std::span<const Key> keys);
/// Throws `Errc::invalid_key`.
RemotePageTable import_table(Bytes bytes);

}  // namespace weft::detail
