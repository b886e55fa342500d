// Weft's sockets stay with this process when it forks.
//
// A peer learns of this process's death when its sockets close. A forked child that kept them open would hide that
// death, and hold the listening port as well. So in a child, each of these numbers names a socket that leads nowhere.
//
// A daemon goes on driving its parent's inline worker, and at the fork nothing tells it from any other child. So a
// child has such a worker's sockets on loan. It keeps them if it drives the worker. A thread in the child ends the loan
// otherwise: after a second if the parent lives on, and else just after the parent's end, or later for a child that has
// left the parent's session.
#pragma once

#include "engine/support/system.hpp"

namespace weft::detail {

/// Marks this thread as one of Weft's, which a child lacks. The sockets that such threads open are not even lent.
void keep_sockets_of_this_thread() noexcept;
/// For a child that drives a worker of its parent's.
void keep_lent_sockets() noexcept;
/// For the fork handler.
void disown_sockets_in_child(pid_t parent, pid_t parents_session) noexcept;

/// `socket` and `accept4`, non-blocking and closed on exec. On failure the result is empty, and `errno` says why.
Fd open_own_socket(int family, int type);
Fd accept_own_socket(int listener);

/// How an `Fd` closes any descriptor.
void close_descriptor(int number) noexcept;

}  // namespace weft::detail
