// How a card reaches memory: keys and their checks, windows, and writes that land late.
#include <sys/uio.h>

#include <algorithm>
#include <cstdio>

#include "fabric/world.hpp"

namespace weft::simulated_verbs {
namespace {

constexpr unsigned remote_rights = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
constexpr std::size_t most_late_writes = 256;

/// A real card would use the pages that it has pinned, which nobody else can see any more.
bool has_reached(const Place& place, ssize_t moved, std::size_t size) {
  if (moved < 0 && errno == ESRCH) return false;
  if (std::cmp_not_equal(moved, size)) {
    std::fprintf(stderr,
                 "simulated verbs: a card touches %zu bytes at %#lx of process %d, which are not mapped for that\n",
                 size, place.address, place.process);
    world.has_complained = true;
  }
  return true;
}

Key* find_key(const QueuePair& pair, std::uint32_t key) {
  const auto found = world.keys.find(key >> 8U);
  const bool is_its = found != world.keys.end() && found->second.owner == pair.owner;
  return is_its && found->second.domain == pair.made.domain ? &found->second : nullptr;
}

void land(const LateWrite& write) { static_cast<void>(write.place.write(write.bytes)); }

void land_host_writes(const auto& is_pushed) {
  std::erase_if(world.late_writes,
                [&](const auto& each) { return is_pushed(each.second) && (land(each.second), true); });
}

void land_gpu_writes(const auto& is_pushed) {
  std::erase_if(world.hidden_gpu_writes, [&](const LateWrite& each) { return is_pushed(each) && (land(each), true); });
}

}  // namespace

bool Place::read(std::span<std::byte> bytes) const {
  const iovec here{bytes.data(), bytes.size()}, there{reinterpret_cast<void*>(address), bytes.size()};
  return has_reached(*this,
                     dma_buf ? ::pread(dma_buf->get(), bytes.data(), bytes.size(), static_cast<off_t>(address))
                             : ::process_vm_readv(process, &here, 1, &there, 1, 0),
                     bytes.size());
}

bool Place::write(std::span<const std::byte> bytes) const {
  const iovec here{const_cast<std::byte*>(bytes.data()), bytes.size()};
  const iovec there{reinterpret_cast<void*>(address), bytes.size()};
  return has_reached(*this,
                     dma_buf ? ::pwrite(dma_buf->get(), bytes.data(), bytes.size(), static_cast<off_t>(address))
                             : ::process_vm_writev(process, &here, 1, &there, 1, 0),
                     bytes.size());
}

std::optional<Place> translate(const QueuePair& pair, std::uint32_t key, std::uint64_t address, std::uint64_t size,
                               unsigned rights) {
  const Key* found = find_key(pair, key);
  if (found == nullptr || found->key != key || (found->access & rights) != rights) return std::nullopt;
  if (found->is_window && (found->pair != pair.number || (rights & remote_rights) == 0)) return std::nullopt;
  const std::uint64_t offset = address - found->iova;
  if (offset > found->size || size > found->size - offset) return std::nullopt;
  Place place = found->start;
  place.address += offset;
  return place;
}

bool store(QueuePair& pair, const Place& place, std::span<const std::byte> bytes, bool may_linger) {
  const Liberties& liberties = world.fabric.liberties;
  if (place.dma_buf ? !liberties.hides_gpu_writes : !liberties.delays_writes || !may_linger) return place.write(bytes);
  LateWrite write{pair.owner, pair.number, pair.owner->card, place, {bytes.begin(), bytes.end()}};
  if (place.dma_buf) {
    // A strict write passes none on its way, so what pushes it out pushes those out too.
    for (LateWrite& earlier : world.hidden_gpu_writes) {
      if (!place.is_relaxed && earlier.card == write.card && earlier.place.gpu == place.gpu &&
          earlier.place.is_data_direct == place.is_data_direct)
        earlier.place.is_relaxed = false;
    }
    world.hidden_gpu_writes.push_back(std::move(write));
    return true;
  }
  const auto half = liberties.linger / 2;
  Time due = Clock::now() + half + std::chrono::microseconds{world.random() % (half.count() + 1)};
  if (!place.is_relaxed) {
    due = std::max(due, pair.last_write_due);
    for (auto& earlier : world.late_writes) {
      if (earlier.second.pair == pair.number) earlier.second.place.is_relaxed = false;
    }
  }
  pair.last_write_due = std::max(due, pair.last_write_due);
  world.late_writes.emplace(due, std::move(write));
  if (world.late_writes.size() > most_late_writes) land(world.late_writes.extract(world.late_writes.begin()).mapped());
  return true;
}

bool load(const QueuePair& pair, const Place& place, std::span<std::byte> bytes) {
  const auto is_pushed = [&](const LateWrite& write) {
    const bool overlaps =
        write.place.address < place.address + bytes.size() && place.address < write.place.address + write.bytes.size();
    return overlaps || !write.place.is_relaxed || !world.fabric.liberties.reads_pass_relaxed_writes;
  };
  if (place.dma_buf) {
    // Data Direct has a PCIe link of its own.
    land_gpu_writes([&](const LateWrite& write) {
      return write.card == pair.owner->card && write.place.gpu == place.gpu &&
             write.place.is_data_direct == place.is_data_direct && is_pushed(write);
    });
  } else {
    land_host_writes([&](const LateWrite& write) { return write.pair == pair.number && is_pushed(write); });
  }
  return place.read(bytes);
}

void land_writes_of(const QueuePair& pair) {
  land_host_writes([&](const LateWrite& write) { return write.pair == pair.number; });
}

void land_writes_of(const Client& client) {
  land_host_writes([&](const LateWrite& write) { return write.owner == &client; });
}

Time land_due_writes() {
  auto& writes = world.late_writes;
  while (!writes.empty() && writes.begin()->first <= Clock::now()) land(writes.extract(writes.begin()).mapped());
  return writes.empty() ? Time::max() : writes.begin()->first;
}

void flush_gpu_writes(pid_t process) {
  land_gpu_writes([&](const LateWrite& write) { return write.place.process == process; });
}

ibv_wc_status bind_window(QueuePair& pair, const Request& request) {
  const bool is_written = (request.bound_access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) != 0;
  const unsigned rights = IBV_ACCESS_MW_BIND | (is_written ? IBV_ACCESS_LOCAL_WRITE : 0);
  const std::optional<Place> place = translate(pair, request.bound_lkey, request.address, request.size, rights);
  Key* window = find_key(pair, request.rkey);
  if (!place || window == nullptr || !window->is_window || window->pair != 0) return IBV_WC_MW_BIND_ERR;
  window->key = request.rkey;
  window->access = request.bound_access;
  window->iova = request.address;
  window->size = request.size;
  window->start = *place;
  window->pair = pair.number;
  window->region = request.bound_lkey >> 8U;
  ++world.keys.at(window->region).windows;
  return IBV_WC_SUCCESS;
}

ibv_wc_status invalidate_window(QueuePair& pair, std::uint32_t key) {
  Key* window = find_key(pair, key);
  if (window == nullptr || window->key != key || window->pair != pair.number) return IBV_WC_MW_BIND_ERR;
  land_writes_of(pair);
  window->pair = 0;
  --world.keys.at(window->region).windows;
  return IBV_WC_SUCCESS;
}

}  // namespace weft::simulated_verbs
