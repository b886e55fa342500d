// The sockets of threaded workers stay with this process when it forks, as their threads do.
//
// A peer learns of this process's death when its sockets close. A forked child that kept them open would hide that
// death, and hold the listening port as well. So in a child, each of these numbers names a socket that leads nowhere.
// An inline worker's sockets are inherited, since a daemon goes on driving it in the child.
#pragma once

#include "engine/support/system.hpp"

namespace weft::detail {

/// Marks this thread as one of Weft's, which a child lacks. Only the sockets that such threads open are kept from it.
void keep_sockets_of_this_thread() noexcept;

/// `socket` and `accept4`, non-blocking and closed on exec. On failure the result is empty, and `errno` says why.
Fd open_own_socket(int family, int type);
Fd accept_own_socket(int listener);

/// How an `Fd` closes any descriptor.
void close_descriptor(int number) noexcept;

}  // namespace weft::detail
