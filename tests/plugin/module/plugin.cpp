// A shared library with Weft linked into it.
#include <weft/weft.hpp>

/// Sends a number to itself, and returns what arrived.
extern "C" int echo(int number) {
  const weft::Context context;
  const weft::Worker worker{context};
  const weft::Listener listener = worker.listen();
  const weft::Endpoint peer = worker.connect(listener.address()).get();
  int received = 0;
  weft::when_all(peer.send(weft::Tag{1}, {&number, sizeof number}),
                 worker.receive(weft::Tag{1}, {&received, sizeof received}))
      .get();
  return received;
}
