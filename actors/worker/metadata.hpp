// A worker's metadata as bytes.
#pragma once

#include <weft/buffer.hpp>
#include <weft/metadata.hpp>

#include "engine/memory/key.hpp"

namespace weft::detail {

/// Throws for arguments that no importer would accept.
std::vector<std::byte> encode_metadata(std::string_view name, const ContextId& context, std::string_view address,
                                       const NamedKeys& keys, const ConstBuffer& data);
/// Throws `Errc::invalid_key`.
Metadata decode_metadata(const ConstBuffer& blob);

}  // namespace weft::detail
