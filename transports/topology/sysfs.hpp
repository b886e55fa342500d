// Reading sysfs, where any file may be missing.
#pragma once

#include <filesystem>
#include <string>

namespace weft::detail {

/// Empty if it cannot be read, as happens with the speed of a link that is down.
std::string first_line(const std::filesystem::path& file);

/// Whether one part of a path reads like "0000:3b:00.0".
bool is_pci_address(const std::filesystem::path& part);
/// The real folder of the PCI function that `device` is, or lies under as a sub-function does. Empty if there is none.
std::filesystem::path pci_function_of(const std::filesystem::path& device);

}  // namespace weft::detail
