// Weft's own kernels, run by a stream's thread.
#include <weft/device/counters.hpp>

#include <algorithm>
#include <bit>
#include <span>
#include <string_view>
#include <thread>

#include "address_space.hpp"
#include "device/kernels/page_loops.hpp"
#include "streams.hpp"

using namespace weft::simulated;
using namespace weft::detail::kernels;
namespace device = weft::device;
namespace words = weft::device::detail;

namespace {

std::atomic<unsigned> widest_copy_grid{0};

/// Last item first, since a kernel promises no order.
template <class ItemAt>
void copy_items(const CUctx_st& context, std::uint64_t count, std::uint32_t per_block, ItemAt item_at) {
  require(per_block >= 1 && per_block <= copy_threads, CUDA_ERROR_ILLEGAL_ADDRESS);
  while (count-- > 0) {
    const Item item = item_at(count);
    require(item.size <= tile_size, CUDA_ERROR_ILLEGAL_ADDRESS);
    copy(context, Agent::kernel, reinterpret_cast<CUdeviceptr>(item.to), reinterpret_cast<CUdeviceptr>(item.from),
         item.size);
  }
}

void copy_all(const CUctx_st& context, CopyList list) {
  if (list.items != nullptr) list.items = reach(context, list.items, list.count);
  copy_items(context, list.count, list.per_block, [&](std::uint64_t index) { return list.item(index); });
}

void copy_all(const CUctx_st& context, CopyPages pages) {
  const auto reach_list = [&](WordList& list, std::size_t words) {
    if (list.words != nullptr) list.words = reach(context, list.words, words);
    require(list.words != nullptr || list.first + words <= CopyPages::room_for_words, CUDA_ERROR_ILLEGAL_ADDRESS);
  };
  for (PageLoops* side : {&pages.to, &pages.from}) {
    std::size_t starts = 1;
    for (PageLoop& loop : std::span{side->loops}.first(side->count)) {
      if (loop.kind == PageLoop::Kind::listed) reach_list(loop.indices, loop.count);
      if (loop.kind == PageLoop::Kind::picks_start) starts = loop.count;
    }
    reach_list(side->starts, 2 * starts);
  }
  require(pages.per_block <= CopyPages::most_per_block, CUDA_ERROR_ILLEGAL_ADDRESS);
  copy_items(context, pages.tiles, pages.per_block, [&](std::uint64_t index) {
    const auto number = static_cast<std::uint32_t>(index);
    const Item tile{std::bit_cast<std::byte*>(pages.address(pages.to, number)),
                    std::bit_cast<const std::byte*>(pages.address(pages.from, number)), pages.size_of(number)};
    const auto bits =
        reinterpret_cast<std::uintptr_t>(tile.to) | reinterpret_cast<std::uintptr_t>(tile.from) | tile.size;
    require(!pages.is_aligned || bits % 16 == 0, CUDA_ERROR_MISALIGNED_ADDRESS);
    return tile;
  });
}

template <class Copy>
void run(const CUctx_st& context, const Copy& kernel) {
  const std::shared_lock running{stop_lock()};
  const Mark& mark = kernel.mark;
  static_cast<void>(reach(context, mark.counts));
  // Sequentially consistent: they stand for a store, a fence and a load.
  if (mark.begun != nullptr) __atomic_store_n(reach(context, mark.begun), mark.count, __ATOMIC_SEQ_CST);
  if (mark.veto == nullptr || __atomic_load_n(reach(context, mark.veto), __ATOMIC_SEQ_CST) < mark.count)
    copy_all(context, kernel);
  words::store_release(reach(context, mark.line), mark.count, words::Scope::system);
}

/// With closed memory the real code gets a copy of the inbox, one entry at a time, that points where the driver can go.
bool try_drain(const CUctx_st& context, const words::Inbox& inbox) {
  const words::Inbox reached{reach(context, inbox.entries, words::Inbox::capacity), reach(context, inbox.posted),
                             reach(context, inbox.applied), reach(context, inbox.state)};
  if (is_memory_open()) return words::try_drain(reached);
  if (words::compare_swap(&reached.state->lock, 0, 1) != 0) return false;
  const std::uint64_t end = words::load_acquire(reached.posted);
  for (std::uint64_t next = words::load_relaxed(reached.applied); next != end; ++next) {
    words::InboxEntry entry = reached.entries[next % words::Inbox::capacity];
    entry.word = reach(context, entry.word);
    entry.result = reach(context, entry.result);
    std::uint64_t posted = 1, applied = 0;
    words::Inbox::State state{};
    words::try_drain({&entry, &posted, &applied, &state});
  }
  words::store_release(reached.applied, end, words::Scope::system);
  words::store_release(&reached.state->lock, 0, words::Scope::gpu);
  return true;
}

void run(const CUctx_st& context, const Drain& drain) {
  // Stands for the store and the fence behind it, which ThreadSanitizer would not follow.
  __atomic_exchange_n(reach(context, drain.started), drain.launch, __ATOMIC_SEQ_CST);
  while (!try_drain(context, drain.inbox)) std::this_thread::yield();
}

device::Status wait_in_closed_memory(const CUctx_st& context, const Wait& wait) {
  if (const auto status = words::check(wait.counters, wait.index); status != device::Status::ok) return status;
  for (const std::uint64_t since_ns = words::now_ns();; std::this_thread::sleep_for(std::chrono::microseconds{50})) {
    const std::uint64_t peer_status = words::load_acquire(&reach(context, wait.counters.peer_status)->refusal);
    const bool is_drained = try_drain(context, wait.counters.inbox);
    if (words::load_acquire(reach(context, wait.counters.words + wait.index)) >= wait.target) return device::Status::ok;
    if (is_drained && peer_status != 0) return static_cast<device::Status>(peer_status);
    if (words::now_ns() - since_ns >= wait.limit_ns) return device::Status::timed_out;
  }
}

void run(const CUctx_st& context, const Wait& wait) {
  const device::Status status =
      is_memory_open() ? device::wait(device::Thread{}, wait.counters, wait.index, wait.target, wait.limit_ns)
                       : wait_in_closed_memory(context, wait);
  if (wait.status != nullptr) *reach(context, wait.status) = status;
}

/// The arguments are copied now, and what they point to is read when the kernel runs.
template <class Arguments>
void launch(CUstream stream, const void* arguments) {
  enqueue(stream, [copied = *static_cast<const Arguments*>(arguments)](auto& context) { run(context, copied); });
}

}  // namespace

struct CUfunc_st {
  std::string_view name;
  unsigned threads;
  void (*launch)(CUstream, const void*);
  CUcontext context;
};

struct CUmod_st {
  std::array<CUfunc_st, 4> functions;
  CUmodule previous;  ///< Keeps them all reachable: none is ever destroyed.
};

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call_in_context([&](CUctx_st& context) {
    static std::atomic<CUmodule> last{nullptr};
    require(image != nullptr);
    require(number_in("CUDA_FORCE_PTX_JIT") == 0 || number_in("CUDA_DISABLE_PTX_JIT") == 0,
            CUDA_ERROR_NO_BINARY_FOR_GPU);
    finish_all_and_block_launches(context);
    *module = new CUmod_st{{{{CopyList::name, copy_threads, launch<CopyList>, &context},
                             {CopyPages::name, CopyPages::threads, launch<CopyPages>, &context},
                             {Drain::name, 1, launch<Drain>, &context},
                             {Wait::name, 1, launch<Wait>, &context}}},
                           nullptr};
    (*module)->previous = last.exchange(*module);
  });
}

CUresult cuModuleUnload(CUmodule /*module*/) { return call_in_context(finish_all); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return call_in_context([&](CUctx_st&) {
    const auto found = std::ranges::find(module->functions, std::string_view{name}, &CUfunc_st::name);
    require(found != module->functions.end(), CUDA_ERROR_NOT_FOUND);
    *function = &*found;
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned /*shared_size*/, CUstream stream,
                        void** parameters, void** /*extra*/) {
  if (is_in_host_function) return CUDA_ERROR_NOT_PERMITTED;
  stop_if_asked();
  return call_in_context([&](CUctx_st& context) {
    require(function->context == &context, CUDA_ERROR_INVALID_HANDLE);
    require(blocks >= 1 && blocks <= (threads == 1 ? 1U : 0x7fffffffU) && threads == function->threads);
    require(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && parameters != nullptr);
    static const bool has_one_work_queue = number_in("CUDA_DEVICE_MAX_CONNECTIONS") == 1;
    if (has_one_work_queue) follow_all(stream);
    follow_value_waits(stream, false);
    function->launch(stream, parameters[0]);
    for (unsigned widest = widest_copy_grid; threads != 1 && widest < blocks;) {
      if (widest_copy_grid.compare_exchange_weak(widest, blocks)) break;
    }
  });
}

/// For tests: the most blocks that a copy kernel has had since the last call.
extern "C" unsigned simulated_cuda_take_widest_copy_grid() { return widest_copy_grid.exchange(0); }
