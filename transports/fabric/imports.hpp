// The providers in software open their sockets so that a program which the host starts would inherit them.
#pragma once

namespace weft::detail::fabric {

/// Has one loaded library, by its handle from `dlopen`, open sockets and epoll descriptors that close on exec. It
/// changes that library's table of imports and nobody else's. Setting the flag afterwards would not do: a provider
/// connects and accepts inside any call, and tells nobody the numbers. Weft can then no longer be unloaded.
void make_imports_close_on_exec(void* library) noexcept;

}  // namespace weft::detail::fabric
