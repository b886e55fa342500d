// Regions that Python has dropped while a peer may have their key. Each lives as long as the program holds its array.
// Use it with the GIL held.
#pragma once

#include "memory.hpp"

namespace weft::python {

/// Shares `memory`. When the last copy goes, it is kept here if its key is out and the program still holds its array.
std::shared_ptr<Memory> share(std::unique_ptr<Memory> memory);
/// Gives a kept region back if it is just like the one that is to be made, so that registering in a loop adds nothing.
std::unique_ptr<Memory> take_kept(const std::shared_ptr<Context>& context, const Borrowed& array, Access access);
/// Releases the kept regions whose arrays the program has let go of. Unless it `is_due`, only some calls look, so that
/// each takes the same time on average however many are kept.
void release_unheld(bool is_due = false);

}  // namespace weft::python
