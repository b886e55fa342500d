// Turning grids into a kernel's loops, and putting each of their lists where the GPU reads it soonest.
#include "device/cuda/copies.hpp"

namespace weft::detail::cuda {
namespace {

using kernels::CopyPages;
using kernels::PageLoop;

class PageLauncher {
 public:
  PageLauncher(Device& device, Stream& stream, const PagePlan& plan, GpuJob& job) noexcept
      : device_(device), stream_(stream), plan_(plan), scratch_(job.scratch), permit_(job.permit) {}

  Ticket launch(const GridPair& pair, Direction direction, std::span<std::byte* const> mapped) {
    words_used_ = 0;
    address_bits_ = kernel_.piece_size = piece_size_for(pair);
    kernel_.tiles_per_piece = static_cast<std::uint32_t>(round_up(kernel_.piece_size, tile) / tile);
    kernel_.tiles = static_cast<std::uint32_t>(pair.local.bytes / kernel_.piece_size * kernel_.tiles_per_piece);
    const bool is_write = direction == Direction::write;
    kernels::PageLoops& local = is_write ? kernel_.from : kernel_.to;
    kernels::PageLoops& remote = is_write ? kernel_.to : kernel_.from;
    // The starts get the room in the arguments first, since every block reads the same one at about the same time.
    list_starts(local, pair.local,
                [&](std::uint32_t region) { return RegionState::of(pair.local.regions[region])->data(); });
    list_starts(remote, pair.remote, [&](std::uint32_t region) { return mapped[region]; });
    list_loops(local, pair.local);
    list_loops(remote, pair.remote);
    kernel_.is_aligned = address_bits_ % 16 == 0;
    // Each batch of a long list costs reads over the bus, which carries about 100 M of them a second.
    const std::uint64_t batch_size = kernel_.tiles > 8192 && has_list_for_each_piece(pair) ? 2 * tile : tile;
    kernel_.per_block = static_cast<std::uint32_t>(
        std::clamp<std::uint64_t>(batch_size / kernel_.piece_size, 1, CopyPages::most_per_block));
    // A thread of this kernel has twice the loads in flight that one of the list's has, so half the blocks will do.
    const std::uint64_t batches = round_up(kernel_.tiles, kernel_.per_block) / kernel_.per_block;
    return device_.launch_copy(stream_, std::min(batches, (stream_.most_blocks + 1) / 2), kernel_, permit_);
  }

 private:
  static constexpr std::uint64_t tile = kernels::tile_size;
  static constexpr std::size_t room_for_starts = 32 * kib;

  /// The kernel is fastest on pieces of one size that fit a tile.
  static std::uint64_t piece_size_for(const GridPair& pair) noexcept {
    const std::uint64_t whole = pair.piece_size(), even_part = std::gcd(whole, tile);
    return whole > tile && even_part >= GridPair::least_cut ? even_part : whole;
  }

  static bool has_list_for_each_piece(const GridPair& pair) noexcept {
    return pair.local.axes.size() == 1 || pair.remote.axes.size() == 1;
  }

  template <class DataOf>
  void list_starts(kernels::PageLoops& side, const PageGrid& grid, DataOf data_of) {
    side.starts = place(2 * grid.starts.size(), nullptr, [&](std::uint32_t* words) {
      for (const PageGrid::Place& start : grid.starts) {
        const std::uint64_t address = address_of(data_of(start.region) + start.offset + grid.offset);
        address_bits_ |= address;
        *words++ = static_cast<std::uint32_t>(address);
        *words++ = static_cast<std::uint32_t>(address >> 32U);
      }
    });
    const std::size_t size = grid.starts.size() * sizeof(std::uint64_t);
    // An upload into the primary context's memory would wait in that context's work queue.
    if (side.starts.words == nullptr || grid.axes.size() < 2 || size > room_for_starts ||
        stream_.kind == Stream::Kind::auxiliary)
      return;
    if (stream_.starts == nullptr) stream_.starts = device_.take_memory(2 * room_for_starts);
    // The stream's order keeps this from overwriting those of an earlier kernel.
    std::byte* on_gpu = stream_.starts + (&side == &kernel_.to ? 0 : room_for_starts);
    check(driver().cuMemcpyAsync(address_of(on_gpu), address_of(side.starts.words), size, stream_.handle),
          "upload the tensors' addresses");
    side.starts.words = reinterpret_cast<const std::uint32_t*>(on_gpu);
  }

  void list_loops(kernels::PageLoops& side, const PageGrid& grid) {
    side.count = 0;
    if (const auto pieces = static_cast<std::uint32_t>(grid.page_size / kernel_.piece_size); pieces > 1)
      side.loops[side.count++] = {{}, kernel_.piece_size, pieces, PageLoop::Kind::even};
    for (std::size_t index = grid.axes.size(); index-- != 0;) {
      const PageGrid::Axis& axis = grid.axes[index];
      PageLoop& loop = side.loops[side.count++];
      loop = {{},
              axis.stride,
              static_cast<std::uint32_t>(axis.count),
              axis.picks_start ? PageLoop::Kind::picks_start : PageLoop::Kind::even};
      address_bits_ |= axis.stride;
      const std::span<const std::uint32_t> indices = axis.indices.words();
      if (indices.empty()) continue;
      loop.kind = PageLoop::Kind::listed;
      loop.indices = place(indices.size(), axis.indices.is_pinned() ? indices.data() : nullptr,
                           [&](std::uint32_t* words) { std::ranges::copy(indices, words); });
    }
  }

  /// A list goes into the arguments if it fits, and is otherwise read over the bus: an upload would delay the kernel by
  /// 10 us. `write` stores the list, unless it is `pinned` already.
  template <class Write>
  kernels::WordList place(std::size_t words, const std::uint32_t* pinned, Write write) {
    if (words <= CopyPages::room_for_words - words_used_) {
      write(&kernel_.words[words_used_]);
      return {nullptr, std::exchange(words_used_, words_used_ + words)};
    }
    if (pinned != nullptr) return {pinned, 0};
    std::uint32_t* copy = take_scratch(words);
    write(copy);
    return {copy, 0};
  }

  std::uint32_t* take_scratch(std::size_t words) {
    if (scratch_.data() == nullptr) {
      std::size_t most = 0;
      for (const auto& [local, remote] : plan_) most += words_to_copy(local) + words_to_copy(remote);
      scratch_ = Gpus::get()->pin(device_.ordinal(), most * sizeof(std::uint32_t));
    }
    return reinterpret_cast<std::uint32_t*>(scratch_.data()) + std::exchange(scratch_used_, scratch_used_ + words);
  }

  static std::size_t words_to_copy(const PageGrid& grid) noexcept {
    std::size_t words = 2 * grid.starts.size();
    for (const PageGrid::Axis& axis : grid.axes) words += axis.indices.is_pinned() ? 0 : axis.indices.words().size();
    return words;
  }

  Device& device_;
  Stream& stream_;
  const PagePlan& plan_;
  PinnedBlock& scratch_;
  GpuPermit* permit_;
  std::size_t scratch_used_ = 0;

  // For the present pair.
  CopyPages kernel_{};
  std::uint32_t words_used_ = 0;
  std::uint64_t address_bits_ = 0;
};

}  // namespace

Ticket copy_pages(Device& device, Stream& stream, Direction direction, const PagePlan& plan,
                  std::span<std::byte* const> mapped, GpuJob& job) {
  PageLauncher launcher{device, stream, plan, job};
  Ticket last = CompletionBoard::done;
  for (const GridPair& pair : plan) {
    last = launcher.launch(pair, direction, mapped);
    mapped = mapped.subspan(pair.remote.regions.size());
  }
  return last;
}

}  // namespace weft::detail::cuda
