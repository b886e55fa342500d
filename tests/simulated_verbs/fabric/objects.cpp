// Making, changing and destroying the cards' objects, with the checks of a kernel driver.
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <cstdio>

#include "fabric/world.hpp"

namespace weft::simulated_verbs {
namespace {

constexpr std::uint64_t page_bytes = 4096;

std::uint64_t whole_pages(std::uint64_t bytes) { return (bytes + page_bytes - 1) / page_bytes * page_bytes; }

std::uint64_t pinned_by(const Key& key) {
  const bool is_pinned = !key.is_window && !key.start.dma_buf && (key.access & IBV_ACCESS_ON_DEMAND) == 0;
  return !is_pinned ? 0 : whole_pages(key.start.address % page_bytes + key.size);
}

/// A send request takes whole blocks of 64 bytes, and each queue a power of two of its entries.
std::uint64_t queue_bytes_of(const order::MakePair& made) {
  const ibv_qp_cap& capacity = made.capacity;
  const std::uint64_t entry = std::max({48 + 16 * capacity.max_send_sge, 36 + capacity.max_inline_data, 192U});
  const std::uint64_t receives = std::uint64_t{capacity.max_recv_wr} * 16 * capacity.max_recv_sge;
  return whole_pages(std::bit_ceil(capacity.max_send_wr * ((entry + 63) / 64 * 64)) +
                     (made.shared_receives != 0 || receives == 0 ? 0 : std::bit_ceil(receives)));
}

Usage usage_of(pid_t process) {
  Usage usage = world.totals;
  usage.pinned_bytes = world.pinned_bytes[process];
  for (const auto& [index, key] : world.keys) {
    if (key.owner->process != process) continue;
    ++(key.is_window ? usage.windows : usage.registrations);
    usage.data_direct_registrations += key.start.is_data_direct ? 1 : 0;
  }
  for (const auto& [number, pair] : world.pairs) {
    if (pair.owner->process != process) continue;
    ++usage.queue_pairs;
    usage.queue_pairs_with_ece += pair.ece_options != 0 ? 1 : 0;
    usage.queue_bytes += queue_bytes_of(pair.made);
  }
  for (const auto& [handle, queue] : world.completion_queues)
    usage.queue_bytes += queue.owner->process == process ? whole_pages(64 * std::bit_ceil(queue.ring->size + 1)) : 0;
  for (const auto& [handle, queue] : world.receive_queues)
    usage.queue_bytes += queue.owner->process == process ? whole_pages(32 * std::bit_ceil(queue.depth + 1ULL)) : 0;
  return usage;
}

/// The attributes that a change of state needs, and those that it may have besides.
std::optional<std::pair<int, int>> attributes_for(ibv_qp_state from, ibv_qp_state to) {
  constexpr int first = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  constexpr int later = IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;
  if (to == IBV_QPS_ERR || to == IBV_QPS_RESET) return {{0, 0}};
  if (from == IBV_QPS_RESET && to == IBV_QPS_INIT) return {{first, 0}};
  if (from == IBV_QPS_INIT && to == IBV_QPS_INIT) return {{0, first}};
  if (from == IBV_QPS_INIT && to == IBV_QPS_RTR) {
    return {{IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                 IBV_QP_MIN_RNR_TIMER,
             IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX}};
  }
  if (from == IBV_QPS_RTR && to == IBV_QPS_RTS)
    return {{IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC, later}};
  if (from == IBV_QPS_RTS && to == IBV_QPS_RTS) return {{0, later}};
  return std::nullopt;
}

/// One member for each order.
struct Driver {
  Client& client;
  std::span<const std::byte> rest;
  File file;
  std::vector<std::byte>& more;

  [[nodiscard]] const Card& card() const { return world.fabric.cards.at(client.card); }
  Answer with(const auto& value) {
    const auto bytes = std::as_bytes(std::span{&value, 1});
    more.assign(bytes.begin(), bytes.end());
    return {};
  }
  Answer misuse(int error, std::string_view what) const {
    complain(client, what);
    return {error};
  }
  /// As on a card, a key's number comes back at once, with another last byte.
  static Answer add(Key key) {
    key.key = static_cast<std::uint32_t>(world.keys.size() + 1) << 8U;
    if (!world.dropped_keys.empty()) {
      key.key = ibv_inc_rkey(world.dropped_keys.back());
      world.dropped_keys.pop_back();
    }
    world.pinned_bytes[key.owner->process] += pinned_by(key);
    return {0, (world.keys[key.key >> 8U] = key).key};
  }

  Answer operator()(order::GetFabric) { return with(world.fabric); }
  Answer operator()(order::GetUsage) { return with(usage_of(client.process)); }
  Answer operator()(order::SetFabric) const {
    Fabric fabric;
    std::memcpy(&fabric, rest.data(), sizeof fabric);
    set_fabric(fabric);
    return {};
  }
  Answer operator()(order::Reset) const {
    set_fabric(world.at_first);
    world.totals = {};
    world.busy_until = {};
    world.random.seed(world.fabric.liberties.seed);
    return {};
  }
  Answer operator()(order::FlushGpuWrites) const {
    flush_gpu_writes(client.process);
    return {};
  }

  Answer operator()(const order::Open& open) {
    if (open.card >= world.fabric.card_count || world.fabric.cards[open.card].has_failed) return {ENODEV};
    client.card = open.card;
    client.event_count = std::move(file);
    return {};
  }
  Answer operator()(order::TakeEvent) const {
    if (client.events.empty()) return {EAGAIN};
    const auto [type, pair] = client.events.front();
    client.events.pop_front();
    return {0, pair, static_cast<std::uint32_t>(type)};
  }

  Answer operator()(const order::Register& memory) {
    const bool is_relaxed = (memory.access & IBV_ACCESS_RELAXED_ORDERING) != 0;
    const bool is_written = (memory.access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)) != 0;
    if (client.is_dead) return {EIO};
    if (memory.size == 0 || (memory.address - memory.iova) % page_bytes != 0 ||
        (memory.is_data_direct && memory.address != 0) ||
        (is_written && (memory.access & IBV_ACCESS_LOCAL_WRITE) == 0)) {
      return {EINVAL};
    }
    if ((card().takes_only_relaxed_ordering && !is_relaxed) || (memory.is_data_direct && !card().has_data_direct))
      return {EOPNOTSUPP};
    if ((memory.access & IBV_ACCESS_ON_DEMAND) != 0 && (is_written || (memory.access & IBV_ACCESS_REMOTE_READ) != 0))
      return misuse(EINVAL, "peers are given rights on memory that is paged on demand");
    Key key{
        .owner = &client, .domain = memory.domain, .access = memory.access, .iova = memory.iova, .size = memory.size};
    key.start = {client.process, memory.address, nullptr, 0, is_relaxed, memory.is_data_direct};
    if (file.get() >= 0) {
      // tests/simulated_cuda says in these ways where a dma-buf begins, on which GPU, and of what mapping type.
      struct stat status{};
      const bool is_mapped_for_pcie = (::fcntl(file.get(), F_GETFL) & O_NONBLOCK) != 0;
      key.start.address += static_cast<std::uint64_t>(::lseek(file.get(), 0, SEEK_CUR));
      if (::fstat(file.get(), &status) != 0 || std::cmp_greater(key.start.address + key.size, status.st_size) ||
          (memory.access & IBV_ACCESS_MW_BIND) != 0 || is_mapped_for_pcie != memory.is_data_direct) {
        return {EINVAL};
      }
      std::uint64_t mapped = key.size;
      for (const auto& [index, other] : world.keys)
        mapped += other.owner->card == client.card && other.start.dma_buf && !other.is_window ? other.size : 0;
      if (mapped > card().bar_bytes) return {ENOMEM};
      if (card().binds_windows_on_gpus) key.access |= IBV_ACCESS_MW_BIND;
      key.start.gpu = static_cast<unsigned>(static_cast<std::uint64_t>(status.st_size) % page_bytes);
      key.start.dma_buf = std::make_shared<File>(std::move(file));
    }
    if (pinned_by(key) != 0 && world.pinned_bytes[client.process] + pinned_by(key) > memory.pin_limit) return {ENOMEM};
    return add(key);
  }
  Answer operator()(const order::MakeWindow& window) const {
    return add({.owner = &client, .domain = window.domain, .is_window = true});
  }
  Answer operator()(const order::DropKey& drop) const {
    const Key& key = world.keys.at(drop.key >> 8U);
    if (key.windows != 0) return misuse(EBUSY, "a registration is dropped while a window is bound to it");
    land_writes_of(client);
    if (key.pair != 0) --world.keys.at(key.region).windows;
    world.pinned_bytes[client.process] -= pinned_by(key);
    world.dropped_keys.push_back(key.key);
    world.keys.erase(drop.key >> 8U);
    return {};
  }

  Answer operator()(order::MakeCompletions) const {
    const auto size = static_cast<std::size_t>(::lseek(file.get(), 0, SEEK_END));
    void* pages = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    if (pages == MAP_FAILED) return {ENOMEM};
    world.completion_queues[++world.last_handle] = {
        &client, {static_cast<CompletionRing*>(pages), [size](CompletionRing* ring) { ::munmap(ring, size); }}};
    return {0, world.last_handle};
  }
  Answer operator()(const order::SetChannel& channel) {
    CompletionQueue& queue = world.completion_queues.at(channel.completions);
    queue.channel = std::move(file);
    queue.cookie = channel.cookie;
    return {};
  }
  Answer operator()(const order::MakeReceives& receives) const {
    world.receive_queues[++world.last_handle] = {&client, receives.depth};
    return {0, world.last_handle};
  }
  Answer operator()(const order::MakePair& made) const {
    if (client.is_dead) return {EIO};
    const std::uint32_t number = ++world.last_handle;
    world.pairs[number] = {
        .owner = &client, .number = number, .made = made, .receives = {&client, made.capacity.max_recv_wr}};
    return {0, number};
  }

  Answer operator()(const order::Modify& change) const {
    QueuePair& pair = world.pairs.at(change.pair);
    const ibv_qp_attr& given = change.attributes;
    const ibv_qp_state to = (change.mask & IBV_QP_STATE) != 0 ? given.qp_state : pair.state();
    if (client.is_dead) return {EIO};
    const auto allowed = attributes_for(pair.state(), to);
    // The peer may have broken it, unknown to its owner.
    if (!allowed && pair.state() == IBV_QPS_ERR) return {EINVAL};
    if (!allowed || (change.mask & ~(IBV_QP_STATE | allowed->second)) != allowed->first)
      return misuse(EINVAL, "a queue pair's change of state is not allowed, or has the wrong attributes");
    ibv_qp_attr next = pair.attributes;
    const auto take = [&](int bit, auto member) {
      if ((change.mask & bit) != 0) next.*member = given.*member;
    };
    take(IBV_QP_PKEY_INDEX, &ibv_qp_attr::pkey_index);
    take(IBV_QP_PORT, &ibv_qp_attr::port_num);
    take(IBV_QP_ACCESS_FLAGS, &ibv_qp_attr::qp_access_flags);
    take(IBV_QP_AV, &ibv_qp_attr::ah_attr);
    take(IBV_QP_PATH_MTU, &ibv_qp_attr::path_mtu);
    take(IBV_QP_DEST_QPN, &ibv_qp_attr::dest_qp_num);
    take(IBV_QP_RQ_PSN, &ibv_qp_attr::rq_psn);
    take(IBV_QP_SQ_PSN, &ibv_qp_attr::sq_psn);
    take(IBV_QP_MAX_DEST_RD_ATOMIC, &ibv_qp_attr::max_dest_rd_atomic);
    take(IBV_QP_MAX_QP_RD_ATOMIC, &ibv_qp_attr::max_rd_atomic);
    take(IBV_QP_TIMEOUT, &ibv_qp_attr::timeout);
    take(IBV_QP_RETRY_CNT, &ibv_qp_attr::retry_cnt);
    take(IBV_QP_RNR_RETRY, &ibv_qp_attr::rnr_retry);
    if (to == IBV_QPS_ERR) {
      break_pair(pair);
      return {};
    }
    if (to == IBV_QPS_RESET) {
      land_writes_of(pair);
      pair = {.owner = &client, .number = pair.number, .made = pair.made, .receives = {&client, pair.receives.depth}};
      return {};
    }
    const bool is_routed =
        next.ah_attr.is_global != 0 ? next.ah_attr.grh.sgid_index < gid_count(card()) : !card().is_ethernet;
    if ((next.port_num != 1 && next.port_num != world.fabric.ports_of(client.card)) ||
        next.pkey_index >= card().pkeys.size() || next.timeout > 31 || next.retry_cnt > 7 || next.rnr_retry > 7 ||
        std::max(next.max_rd_atomic, next.max_dest_rd_atomic) > max_reads ||
        (to == IBV_QPS_RTR && (!is_routed || next.path_mtu < IBV_MTU_256 || next.path_mtu > IBV_MTU_4096))) {
      return {EINVAL};
    }
    next.qp_state = to;
    pair.attributes = next;
    return {};
  }
  /// Grants what the card has of the options.
  Answer operator()(const order::SetEce& ece) const {
    QueuePair& pair = world.pairs.at(ece.pair);
    if (card().ece_options == 0) return {EOPNOTSUPP};
    if (pair.state() != IBV_QPS_INIT) return misuse(EINVAL, "ECE is set at another time than just before RTR");
    return {0, 0, pair.ece_options = ece.options & card().ece_options};
  }

  Answer operator()(const order::Destroy& object) const {
    const std::uint32_t handle = object.handle;
    if (const auto pair = world.pairs.find(handle); pair != world.pairs.end()) {
      land_writes_of(pair->second);
      std::erase_if(client.events, [&](const auto& event) { return event.second == handle; });
      world.busy_pairs.erase(handle);
      world.pairs.erase(pair);
      return {};
    }
    for (const auto& [number, pair] : world.pairs) {
      if (pair.made.sends_to == handle || pair.made.receives_to == handle || pair.made.shared_receives == handle)
        return misuse(EBUSY, "a queue is destroyed while a queue pair uses it");
    }
    world.completion_queues.erase(handle);
    world.receive_queues.erase(handle);
    return {};
  }

  Answer operator()(const order::Post& post) const {
    const std::span requests{reinterpret_cast<const Request*>(rest.data()), rest.size() / sizeof(Request)};
    const auto found = world.pairs.find(post.handle);
    QueuePair* pair = found != world.pairs.end() ? &found->second : nullptr;
    if (pair != nullptr && pair->state() < (post.is_send ? IBV_QPS_RTS : IBV_QPS_INIT))
      return misuse(EINVAL, "a request is posted to a queue pair that is not ready for it");
    if (pair != nullptr && post.is_send) {
      post_send(*pair, requests);
      return {};
    }
    ReceiveQueue& queue = pair != nullptr ? pair->receives : world.receive_queues.at(post.handle);
    if (queue.posted.size() + requests.size() > queue.depth) return misuse(ENOMEM, "a receive queue overruns");
    queue.posted.insert(queue.posted.end(), requests.begin(), requests.end());
    if (pair != nullptr && pair->state() == IBV_QPS_ERR) break_pair(*pair);
    return {};
  }
};

void tell_of_changes(Client& client, const Card& before, const Card& after, bool is_removed) {
  if (after.has_failed || is_removed) {
    client.is_dead = true;
    for (auto& [number, pair] : world.pairs) {
      if (pair.owner == &client) break_pair(pair);
    }
    return raise_event(client, IBV_EVENT_DEVICE_FATAL);
  }
  if (after.is_up != before.is_up) raise_event(client, after.is_up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
  if (after.lid != before.lid) raise_event(client, IBV_EVENT_LID_CHANGE);
  if (after.pkeys != before.pkeys) raise_event(client, IBV_EVENT_PKEY_CHANGE);
  if (after.ip != before.ip) raise_event(client, IBV_EVENT_GID_CHANGE);
}

}  // namespace

void complain(const Client& client, std::string_view what) {
  std::fprintf(stderr, "simulated verbs: in process %d, %.*s\n", client.process, static_cast<int>(what.size()),
               what.data());
  world.has_complained = true;
}

Answer obey(Client& client, const Order& order, std::span<const std::byte> rest, File file,
            std::vector<std::byte>& more) {
  return std::visit(Driver{client, rest, std::move(file), more}, order);
}

void forget(Client& client) {
  const auto is_its = [&](const auto& each) { return each.second.owner == &client; };
  for (const auto& [index, key] : world.keys) {
    if (key.owner != &client) continue;
    world.pinned_bytes[client.process] -= pinned_by(key);
    world.dropped_keys.push_back(key.key);
  }
  std::erase_if(world.busy_pairs, [&](std::uint32_t number) { return world.pairs.at(number).owner == &client; });
  std::erase_if(world.late_writes, is_its);
  std::erase_if(world.keys, is_its);
  std::erase_if(world.pairs, is_its);
  std::erase_if(world.completion_queues, is_its);
  std::erase_if(world.receive_queues, is_its);
  world.clients.erase(client.socket.get());
}

void set_fabric(const Fabric& fabric) {
  const Fabric before = std::exchange(world.fabric, fabric);
  show_in_sysfs(fabric);
  if (fabric.liberties.seed != before.liberties.seed) world.random.seed(fabric.liberties.seed);
  for (auto& [socket, client] : world.clients) {
    if (client.card == max_cards || client.is_dead) continue;
    if (!fabric.liberties.delays_writes || fabric.liberties.linger != before.liberties.linger) land_writes_of(client);
    if (!fabric.liberties.hides_gpu_writes) flush_gpu_writes(client.process);
    tell_of_changes(client, before.cards[client.card], fabric.cards[client.card], client.card >= fabric.card_count);
    if (fabric.ports_of(client.card) == 2 && !client.is_dead)
      tell_of_changes(client, before.cards[client.card + 1], fabric.cards[client.card + 1], false);
  }
}

void raise_event(Client& client, ibv_event_type type, std::uint32_t pair) {
  client.events.emplace_back(type, pair);
  ::eventfd_write(client.event_count.get(), 1);
}

}  // namespace weft::simulated_verbs
