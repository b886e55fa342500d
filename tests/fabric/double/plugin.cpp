// Stands for a plug-in that has linked Weft's static library, and which its host may unload.
#include <unistd.h>

#include "engine/support/system.hpp"
#include "transports/fabric/imports.cpp"  // NOLINT(bugprone-suspicious-include): linking the room takes far longer.

std::size_t weft::detail::system_page_size() noexcept { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

extern "C" [[gnu::visibility("default")]] void change_imports(void* library) {
  weft::detail::fabric::make_imports_close_on_exec(library);
}
