// Each side registers its cache once, and the decode side hands over its key. For each request it then names the
// blocks that it has set aside. The prefill side puts one layer after the other there, each with a note, so that
// decoding could start on the first layer while the others are on their way.
#include "kv/kv.hpp"

#include <algorithm>
#include <bitset>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <stdexcept>

#include "common/conversation.hpp"
#include "common/two_processes.hpp"
#include "common/way.hpp"
#include "kv/cache.hpp"

namespace weft::apps::kv {
namespace {

using Milliseconds = std::chrono::duration<double, std::milli>;

/// Enough to keep the lane busy. More would share it with the layer that is needed next, and so make that late.
constexpr std::size_t layers_in_flight = 2;

/// Serves one decode process.
void prefill(const std::string& address, bool on_gpu, const std::function<void(const Listener&)>& listening) {
  const Context context;
  const Worker worker{context};
  const Listener listener = worker.listen(address);
  listening(listener);
  // From any source, so that a visitor that says nothing, such as `weft info`, is not taken for the decode side.
  const OwnedMessage hello = worker.receive(text_tag).get();
  const Endpoint peer = hello.source;

  std::size_t tokens = 0;
  std::size_t requests = 0;
  std::string key;
  if (!(std::istringstream{text_in(hello)} >> tokens >> requests >> key) || tokens == 0 || tokens > max_tokens) {
    throw std::runtime_error{peer.name() + " is not the decode side of `weft kv`"};
  }
  Cache cache{context, tokens, on_gpu};
  const PageTable ours{cache.region(), page_size};
  const RemotePageTable theirs{context.import_key(key), page_size};

  for (std::size_t request = 0; request <= requests; ++request) {
    const Blocks from = cache.pick_blocks(2 * request);
    for (std::size_t layer = 0; layer < layers; ++layer) cache.compute(request, layer, from);
    tell(peer);  // The request is computed. A real engine would put each layer as soon as it has it.

    Blocks to(from.size());
    to.resize(peer.receive(data_tag, to).get().size / sizeof to[0]);
    std::vector<Future<>> puts;
    puts.reserve(layers);
    for (std::size_t layer = 0; layer < layers; ++layer) {
      if (layer >= layers_in_flight) puts[layer - layers_in_flight].get();
      puts.push_back(peer.put(ours[cache.pages(layer, from)], theirs[cache.pages(layer, to)], Signal::note(layer)));
    }
    for (Future<>& put : std::span{puts}.last(layers_in_flight)) put.get();
    hear(worker, peer);  // The request is verified.
  }
  tell(peer, way_taken({}, peer.metrics()).route);
  peer.closed().get();
}

/// Gives the next layer to have arrived.
std::size_t await_layer(const Worker& worker, const Endpoint& peer, std::bitset<layers>& arrived) {
  const std::uint64_t layer = worker.next_note(peer).get().id();
  if (layer >= layers || arrived[layer]) throw std::runtime_error{"a stray note names layer " + std::to_string(layer)};
  arrived.set(layer);
  return layer;
}

double median(std::vector<Milliseconds> times) {
  std::ranges::sort(times);
  return times[times.size() / 2].count();
}

void decode(const std::string& address, const Flags& flags) {
  const Context context;
  Cache cache{context, flags.tokens, flags.memory == "cuda"};
  const Worker worker{context};
  const Endpoint peer = worker.connect(address).get();
  tell(peer, std::to_string(flags.tokens) + ' ' + std::to_string(flags.requests) + ' ' + cache.region().key().text());

  // Request 0 pays for mapping, and is not timed. It verifies each layer the moment that its signal is here.
  std::vector<Milliseconds> to_first_layer;
  std::vector<Milliseconds> in_all;
  for (std::size_t request = 0; request <= flags.requests; ++request) {
    const Blocks blocks = cache.pick_blocks(2 * request + 1);
    hear(worker, peer);
    const auto start = std::chrono::steady_clock::now();
    peer.send(data_tag, blocks).get();
    // Each note speaks for its own layer, and they come in the order that the layers finish.
    for (std::bitset<layers> arrived; !arrived.all();) {
      const std::size_t layer = await_layer(worker, peer, arrived);
      if (request == 0) {
        cache.verify(request, layer, blocks);
        continue;
      }
      if (layer == 0) to_first_layer.emplace_back(std::chrono::steady_clock::now() - start);
      if (arrived.all()) in_all.emplace_back(std::chrono::steady_clock::now() - start);
    }
    for (std::size_t layer = 0; layer < layers; ++layer) cache.verify(request, layer, blocks);
    tell(peer);
  }
  const std::string route = hear(worker, peer);
  peer.close().get();

  const std::size_t bytes = cache.region().size() / 2;
  std::cout << flags.tokens << " tokens, " << layers << " layers: " << bytes / page_size << " pages of 32 KiB, "
            << (bytes >> 20) << " MiB a request, into " << flags.memory << " memory over " << route << '\n'
            << std::fixed << std::setprecision(3) << "first layer " << median(to_first_layer) << " ms, all layers "
            << median(in_all) << " ms, " << std::setprecision(2) << static_cast<double>(bytes) / median(in_all) / 1e6
            << " GB/s (medians of " << flags.requests << ")\nEvery byte was verified.\n";
}

}  // namespace

void run(const Flags& flags) {
  const bool on_gpu = flags.memory == "cuda";
  if (!flags.prefill.empty()) return decode(flags.prefill, flags);
  if (!flags.listen.empty()) {
    return prefill(flags.listen, on_gpu, [](const Listener& listener) {
      std::cout << "Waiting for a decode process on " << listener.address() << '\n' << std::flush;
    });
  }
  run_two_processes(
      [&](const Announce& announce) {
        prefill("127.0.0.1:0", on_gpu, [&](const Listener& listener) { announce(listener.port()); });
      },
      [&](std::uint16_t port) { decode("127.0.0.1:" + std::to_string(port), flags); });
}

}  // namespace weft::apps::kv
