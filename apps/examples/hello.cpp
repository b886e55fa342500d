// A server hands out a key to its memory; a client writes there and signals that it has.
#include <weft/weft.hpp>

#include <iostream>
#include <string_view>

constexpr weft::Tag key_tag{1};
constexpr std::string_view greeting = "hello, weft";

weft::Future<> server(const weft::Context& context, const weft::Worker& worker, const weft::Listener& listener) {
  const weft::Endpoint peer = co_await listener.accept();
  const weft::Region inbox = context.allocate(4096);
  const weft::Key key = inbox.key();
  co_await peer.send(key_tag, key);

  const weft::Note note = co_await worker.next_note();  // A signal arrives after its data.
  std::cout << "request " << note.id() << ": " << reinterpret_cast<const char*>(inbox.data()) << '\n';
  co_await peer.closed();
}

weft::Future<> client(const weft::Context& context, const weft::Worker& worker, std::string address) {
  const weft::Endpoint peer = co_await worker.connect(address);
  const weft::OwnedMessage key = co_await worker.receive(key_tag);
  const weft::RemoteRegion inbox = context.import_key(key.bytes);

  co_await peer.put(greeting, inbox.slice(0, greeting.size()), weft::Signal::note(42));
  co_await peer.close();
}

int main() {
  const weft::Context context;
  const weft::Worker worker{context};
  const weft::Listener listener = worker.listen("127.0.0.1:0");  // Port 0 picks a free one.
  weft::when_all(server(context, worker, listener), client(context, worker, listener.address())).get();
}
