// The copy kernels: pages that are shuffled on both sides, between two processes, beside one contiguous copy.
#include "cases.hpp"
#include "contiguous.hpp"

namespace weft::bench {
namespace {

struct Variant {
  std::string group;
  std::string remark;
  bool is_list = false;
  std::size_t local_offset = 0;
  std::size_t remote_offset = 0;
  Setup setup{};
};

Figures beside_contiguous(benchmark::State& state, Direction direction, const Layout& layout, const Timed& timed) {
  return compare(state, {Work::Unit::bytes, layout.bytes()}, timed,
                 [&] { return contiguous_copy(direction, layout.bytes()); });
}

Figures move_pages(benchmark::State& state, Direction direction, const Layout& layout, const Variant& variant) {
  const Side side = open_session(variant.setup);
  const Endpoint& peer = side.peer();
  const bool is_put = direction == Direction::put;
  const Shuffle shuffle{layout.count};
  const std::vector<std::uint32_t>& local = is_put ? shuffle.from : shuffle.to;
  const std::vector<std::uint32_t>& remote = is_put ? shuffle.to : shuffle.from;

  const PageTable mine{side.local(Kind::gpu).slice(variant.local_offset, layout.extent()), layout.size};
  const RemotePageTable theirs{side.remote(Kind::gpu).slice(variant.remote_offset, layout.extent()), layout.size};
  std::vector<Element> list;
  for (std::size_t i = 0; variant.is_list && i < layout.count; ++i) {
    list.emplace_back(side.local(Kind::gpu).slice(variant.local_offset + local[i] * layout.size, layout.size),
                      side.remote(Kind::gpu).slice(variant.remote_offset + remote[i] * layout.size, layout.size));
  }
  const auto move = [&](const auto&... what) {
    await(is_put ? peer.put(what..., {}, Completion::visible_at_target) : peer.read(what...));
  };
  const Timed timed = [&] {
    return median_seconds_of(bulk_runs, [&] { variant.is_list ? move(list) : move(mine[local], theirs[remote]); });
  };

  const Place near = here(side, Kind::gpu, variant.local_offset), far = there(Kind::gpu, variant.remote_offset);
  return beside_contiguous(state, direction, layout,
                           [&] { return verified(is_put ? near : far, is_put ? far : near, layout, timed); });
}

cudaError_t copy_batch(void** to, void** from, std::size_t* sizes, std::size_t count, cudaStream_t stream) {
  cudaMemcpyAttributes attributes{};
  attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
  std::size_t first = 0;
#if CUDART_VERSION < 13000
  std::size_t failed = 0;
  return cudaMemcpyBatchAsync(to, from, sizes, count, &attributes, &first, 1, &failed, stream);
#else
  return cudaMemcpyBatchAsync(to, from, sizes, count, &attributes, &first, 1, stream);
#endif
}

/// What CUDA offers for the same put.
Figures copy_pages(benchmark::State& state, const Layout& layout, bool is_batch) {
  const Gpu& gpu = Gpu::get();
  cudaStream_t stream = gpu.launch().stream;
  const Shuffle shuffle{layout.count};
  std::vector<void*> to(layout.count);
  std::vector<void*> from(layout.count);
  std::vector<std::size_t> sizes(layout.count, layout.size);
  for (std::size_t i = 0; i < layout.count; ++i) {
    to[i] = peer_spare().mapped + shuffle.to[i] * layout.size;
    from[i] = gpu.memory() + shuffle.from[i] * layout.size;
  }
  const auto copy = [&] {
    if (is_batch) {
      check(copy_batch(to.data(), from.data(), sizes.data(), layout.count, stream), "cudaMemcpyBatchAsync");
    } else {
      for (std::size_t i = 0; i < layout.count; ++i)
        check(cudaMemcpyAsync(to[i], from[i], layout.size, cudaMemcpyDeviceToDevice, stream), "cudaMemcpyAsync");
    }
    gpu.finish();
  };
  return beside_contiguous(state, Direction::put, layout, [&] {
    return verified({gpu.memory(), false}, peer_spare().place, layout, [&] { return seconds_of(copy); });
  });
}

std::string name_of(const Layout& layout) { return std::to_string(layout.count) + 'x' + std::to_string(layout.size); }
std::string title_of(const Layout& layout) { return std::to_string(layout.count) + " x " + size_text(layout.size); }

void add_move(Direction direction, const Layout& layout, const Variant& variant) {
  const std::string verb = direction == Direction::put ? "put" : "read";
  add({.name = variant.group + '/' + verb + '/' + name_of(layout),
       .title = verb + ' ' + title_of(layout) + ", " + variant.remark,
       .baseline = "one copy",
       .run = [=](benchmark::State& state) { return move_pages(state, direction, layout, variant); }});
}

}  // namespace

void add_page_cases() {
  const std::array layouts{Layout{.count = 32768, .size = 32 * kib, .is_shuffled = true},
                           Layout{.count = 4096, .size = 4 * kib, .is_shuffled = true},
                           Layout{.count = 168'000, .size = 576, .is_shuffled = true}};
  for (const Variant& variant : {Variant{"pages", "page tables"}, Variant{"lists", "elements", true}}) {
    for (const Layout& layout : layouts) {
      for (const Direction direction : {Direction::put, Direction::read}) add_move(direction, layout, variant);
    }
  }
  add_move(Direction::put, layouts[0],
           {.group = "pages/misaligned", .remark = "misaligned", .local_offset = 1, .remote_offset = 6});
  add_move(
      Direction::put, layouts[0],
      {.group = "pages/capped", .remark = "`WEFT_COPY_BLOCKS=16`", .setup = {.setting = "copy_blocks", .value = 16}});

  for (const bool is_batch : {false, true}) {
    for (const Layout& layout : layouts) {
      add({.name = (is_batch ? "memcpy/batch/" : "memcpy/each/") + name_of(layout),
           .title = "without Weft: " + title_of(layout) +
                    (is_batch ? ", `cudaMemcpyBatchAsync`" : ", a `cudaMemcpyAsync` each"),
           .baseline = "one copy",
           .run = [=](benchmark::State& state) { return copy_pages(state, layout, is_batch); },
           .repetitions = 3});
    }
  }
}

}  // namespace weft::bench
