// Looking up the peer's keys, and keeping its files mapped.
#include "transports/shm/peer_memory.hpp"

#include <sys/stat.h>

#include <cerrno>

#include "engine/support/text.hpp"
#include "transports/net/iovecs.hpp"

namespace weft::detail::shm {
namespace {
/// Mapping a larger file's pages up front would hold the worker up for too long.
constexpr std::size_t most_populated = 2048 * mib;
/// What one peer may take of this process's 65,530 mappings and 128 TiB of addresses. The rest goes through the ring.
constexpr std::size_t most_files = 32'768;
constexpr std::size_t most_mapped = std::size_t{16} << 40U;

/// A region has all its pages. Populating a file with holes would allocate them, at this process's cost.
bool has_all_pages(const Fd& file) {
  struct stat status{};
  return ::fstat(file.get(), &status) == 0 && status.st_blocks >= status.st_size / 512;
}
}  // namespace

const KeyView& PeerMemory::load(const Handle& key, KeyView& view) noexcept {
  view = keys_.view_of(key);
  const std::span<std::byte> file = view.file() != 0 ? bytes_of_file(view.file()) : std::span<std::byte>{};
  if (!file.empty() && !view.map(file)) view = {};
  return view;
}

PeerMemory::FileState PeerMemory::state_of(std::uint64_t file) const {
  const auto found = files_.find(file);
  return found != files_.end() ? found->second.state : FileState::unknown;
}

std::span<std::byte> PeerMemory::bytes_of_file(std::uint64_t file) const {
  const auto found = files_.find(file);
  if (found == files_.end()) return {};
  return {found->second.mapping.data(), found->second.mapping.size()};
}

void PeerMemory::set_state(std::uint64_t file, FileState state) {
  if (File& known = files_[file]; known.state != FileState::mapped) known.state = state;
}

std::string PeerMemory::add_file(std::uint64_t file, const Fd& descriptor) {
  sweep();
  if (!keys_.is_live(file) || state_of(file) == FileState::mapped) return {};
  const bool has_room = files_.size() < most_files;
  if (has_room || files_.contains(file)) set_state(file, FileState::unmappable);
  if (!has_room) return concat("this process maps at most ", most_files, " regions of one peer");
  if (!descriptor) return "its descriptor did not arrive: a side is at its limit on open files (ulimit -n)";
  Result<Mapping> mapping = attempt([&] { return Mapping::of_file(descriptor.get(), Mapping::Rights::read_write); });
  if (!mapping) return mapping.message();
  std::size_t mapped = mapping->size();
  for (const auto& [id, known] : files_) mapped += known.mapping.size();
  if (mapped > most_mapped) return "this process maps at most 16 TiB of one peer";
  if (mapping->size() <= most_populated && has_all_pages(descriptor)) mapping->populate();
  files_[file] = {FileState::mapped, std::move(*mapping)};
  return {};
}

void PeerMemory::sweep() {
  if (std::erase_if(files_, [&](const auto& file) { return !keys_.is_live(file.first); }) == 0) return;
  views_ = {};
  cached_ = {};
}

int PeerMemory::pull(std::span<iovec> local, std::span<iovec> remote, const Permit* permit) const noexcept {
  const int process = link_.pid();
  for (bool has_read = false; !local.empty(); has_read = true) {
    const long count = permit != nullptr
                           ? permit->pull(process, local, remote)
                           : ::process_vm_readv(process, local.data(), local.size(), remote.data(), remote.size(), 0);
    if (count == -ECANCELED && has_read) return EFAULT;  // That is what cut the last call short.
    if (count <= 0) return count == 0 ? EFAULT : permit != nullptr ? static_cast<int>(-count) : errno;
    local = advance(local, static_cast<std::size_t>(count));
    remote = advance(remote, static_cast<std::size_t>(count));
  }
  // A process id is given out again, so what was read is the peer's only if the peer still lives.
  return link_.has_ended() ? ESRCH : 0;
}

}  // namespace weft::detail::shm
