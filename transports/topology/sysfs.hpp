// Reading sysfs, where any file may be missing.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace weft::detail {

/// Empty if it cannot be read, as happens with the speed of a link that is down.
std::string first_line(const std::filesystem::path& file);
/// The 0 of "0-55,112-167", or the 32 of "32.0 GT/s PCIe".
std::optional<unsigned> leading_number(std::string_view text);
/// What a folder holds, sorted.
std::vector<std::string> names_in(const std::filesystem::path& folder);

/// Whether one part of a path reads like "0000:3b:00.0".
bool is_pci_address(const std::filesystem::path& part);
/// The real folder of the PCI function that `device` is, or lies under as a sub-function does. Empty if there is none.
std::filesystem::path pci_function_of(const std::filesystem::path& device);

}  // namespace weft::detail
