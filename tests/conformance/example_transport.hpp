// A transport that lives wholly in the tests, and that no other code knows by name. It shows what a new one takes.
#pragma once

#include <atomic>
#include <cstdint>

namespace weft::test {

/// Gives the transport "example" to the contexts that are made from here on.
void register_example_transport();

/// The step at which the example's negotiation declines, for tests of what the handshake makes of that.
enum class ExampleStep : std::uint8_t { none, start, offer, answer, confirm, complete };
inline std::atomic<ExampleStep> example_declines_at{ExampleStep::none};

}  // namespace weft::test
