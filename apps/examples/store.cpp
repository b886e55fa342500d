// A server that lends its memory to any number of clients, and a client that writes a block and reads it back.
#include <weft/weft.hpp>

#include <iostream>

using namespace std::chrono_literals;

constexpr weft::Tag key_tag{1};
constexpr std::size_t block_size = 4096;

// One of these runs for each client. The client's access ends with `grant`.
weft::Future<> attend(weft::Endpoint client, weft::Grant grant) {
  const weft::Key key = grant.key();
  co_await client.send(key_tag, key);
  const weft::Result<void> end = co_await client.closed().as_result();
  if (!end) std::cerr << end.message() << '\n';
}

weft::Future<> serve(const weft::Context& context, const weft::Worker& worker, std::string address) {
  const weft::Region blocks = context.allocate(1024 * block_size);
  const weft::Listener listener = worker.listen(address);
  std::cout << "listening on " << listener.address() << '\n' << std::flush;
  while (true) attend(co_await listener.accept(), blocks.grant());  // A coroutine goes on without its future.
}

weft::Future<> use(const weft::Context& context, const weft::Worker& worker, std::string address) {
  const weft::Endpoint server = co_await worker.connect(address);
  const weft::OwnedMessage key = co_await worker.receive(weft::Match{key_tag}.from(server));
  const weft::RemoteSlice block = context.import_key(key.bytes).slice(7 * block_size, block_size);

  const std::string written(block_size, 'w');
  std::string read(block_size, ' ');
  co_await server.put(written, block);
  co_await server.flush();  // Now it is at the server.
  co_await server.read(read, block);
  std::cout << "block 7 came back " << (read == written ? "whole" : "damaged") << '\n';
  co_await server.close();
}

int main(int argc, char** argv) {
  const std::string role = argc == 3 ? argv[1] : "";
  if (role != "serve" && role != "use") {
    std::cerr << "Usage: store serve|use HOST:PORT\n";
    return 2;
  }
  try {
    const weft::Context context;
    const weft::Worker worker{context};  // It has a thread of its own, on which the coroutines resume.
    (role == "serve" ? serve(context, worker, argv[2]) : use(context, worker, argv[2]).timeout(30s)).get();
  } catch (const weft::Exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
