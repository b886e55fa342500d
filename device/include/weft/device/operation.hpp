// How a kernel's operation is carried out: checked, moved, signalled. Not part of the API.
#pragma once

#include <weft/device/arguments.hpp>
#include <weft/device/arrival.hpp>
#include <weft/device/groups.hpp>
#include <weft/device/peer_status.hpp>
#include <weft/device/queue.hpp>

namespace weft::device::detail {

WEFT_DEVICE Scope scope_of(const Element& element) { return element.is_on_this_gpu != 0 ? Scope::gpu : Scope::system; }

WEFT_DEVICE void add_to_mapped(const Element& element, const Counter& counter, Scope scope) {
  // Release: publishes the group's writes to the acquire load of whoever reads the counter.
  add_release(reinterpret_cast<std::uint64_t*>(element.mapped + counter.offset), counter.amount, scope);
}

/// By one thread.
WEFT_DEVICE Status post_addition(const List& list, const Counter& counter, const Options& options, std::uint64_t& end) {
  const Thread alone;
  const std::uint64_t amount = counter.amount;
  return Queue{list.channels, options.channel}.post(alone, {list.id, counter.element, counter.offset},
                                                    reinterpret_cast<const std::byte*>(&amount), sizeof amount,
                                                    Stamp::is_add | (options.no_delay ? Stamp::is_urgent : 0), end);
}

/// The fast path, for one part to a peer that is well: mapped on a channel with nothing queued, or one record.
/// False means only "not this way": nothing was written, and the general way will either work or say why not.
template <class Group>
WEFT_DEVICE bool try_put(Group& group, const List& list, const Part& part, const Counter& counter,
                         const Options& options, Request& request) {
  const bool has_counter = counter.element != Counter::none;
  if (part.element >= list.size() || (has_counter && counter.element >= list.size())) return false;
  const Element data = list.elements[part.element];
  const Element word = list.elements[has_counter ? counter.element : part.element];
  const Queue queue{list.channels, options.channel};
  const bool is_mapped = data.mapped != nullptr;
  bool must_wait = false;
  if (group.rank() == 0) {
    // Relaxed: what matters here are the group's own earlier posts.
    const std::uint64_t claimed = is_mapped ? load_relaxed(&queue.state().claimed) : 0;
    must_wait =
        !queue.is_done(claimed) ||
        refusal_of(list, data.link + 1, claimed != 0 ? load_relaxed(&queue.state().loss_seen_at_ns) : 0) != Status::ok;
  }
  const bool is_simple = is_mapped ? !has_counter || word.takes_atomics != 0 : part.size - 1 < max_payload;
  if (!is_simple || data.link != word.link || check(part, data) != Status::ok ||
      (has_counter && check(counter, word) != Status::ok) || group.share(must_wait ? 1 : 0) != 0) {
    return false;
  }
  if (is_mapped) {
    copy_bytes(data.mapped + part.remote_offset, data.local + part.local_offset, part.size, group.rank(), group.size());
    group.sync();
    if (has_counter && group.rank() == 0)
      add_to_mapped(word, counter, data.is_on_this_gpu != 0 ? scope_of(word) : Scope::system);
    return true;
  }
  request.channel = options.channel;
  request.peer_status = data.link + 1;
  request.status = queue.post(group, {list.id, part.element, part.remote_offset}, data.local + part.local_offset,
                              static_cast<std::uint32_t>(part.size),
                              options.no_delay && !has_counter ? Stamp::is_urgent : 0, request.end);
  if (!has_counter || request.status != Status::ok) return true;
  if (group.rank() == 0) request.status = post_addition(list, counter, options, request.end);
  request.status = share(group, request.status);
  request.end = group.share(group.rank() == 0 ? request.end : 0);
  return true;
}

/// One call by one group, the general way.
template <class Group>
class Operation {
 public:
  WEFT_DEVICE Operation(Group& group, const List& list, const Parts& parts, const Counter& counter,
                        const Options& options)
      : group_(group), list_(list), parts_(parts), counter_(counter), options_(options) {}

  WEFT_DEVICE Request run() {
    Request request{0, 0, options_.channel, 0, check_arguments()};
    if (request.status != Status::ok) return request;
    request.status = prepare();
    WEFT_ROLLED
    for (std::uint32_t index = 0; index < parts_.count && request.status == Status::ok; ++index)
      request.status = move(index);
    group_.sync();
    if constexpr (spans_grid<Group>) {
      if (has_counter() || options_.request != nullptr) request.grid_tag = Arrival::next_tag(group_);
      if (request.grid_tag != 0 && group_.rank() == 0) request.status = arrive(request.grid_tag, request.status);
    } else if (request.status == Status::ok && group_.rank() == 0) {
      request.status = signal();
    }
    // Only the first thread knows how the counter fared.
    request.status = share(group_, request.status);
    request.end = group_.share(group_.rank() == 0 ? end_ : 0);
    request.peer_status = link_ == many_links ? 0 : link_ + 1;
    return request;
  }

 private:
  static constexpr std::uint32_t no_link = ~std::uint32_t{0}, many_links = no_link - 1;
  static constexpr std::uint32_t warp_size = 32, most_for_a_warp = 4096;

  [[nodiscard]] WEFT_DEVICE Queue queue() const { return {list_.channels, options_.channel}; }
  [[nodiscard]] WEFT_DEVICE bool has_counter() const { return counter_.element != Counter::none; }
  [[nodiscard]] WEFT_DEVICE const Element& element_of(std::uint32_t index) const {
    return list_.elements[parts_.at(index, list_, counter_).element];
  }
  /// A counter follows its data into the queue.
  [[nodiscard]] WEFT_DEVICE bool is_counter_mapped() const {
    return !has_queued_ && list_.elements[counter_.element].takes_atomics != 0;
  }

  WEFT_DEVICE Status check_arguments() {
    if constexpr (spans_grid<Group>) {
      if (group_.blocks() > Arrival::max_blocks) return Status::invalid_argument;
    }
    if (has_counter() && counter_.element >= list_.size()) return Status::bad_index;
    Status status = has_counter() ? check(counter_, list_.elements[counter_.element]) : Status::ok;
    WEFT_ROLLED
    for (std::uint64_t index = group_.rank(); index < parts_.count && status == Status::ok; index += group_.size())
      status = check(list_, parts_, static_cast<std::uint32_t>(index), counter_);
    return share(group_, status);
  }

  /// Finds out which routes and peers the operation takes, and whether it may.
  WEFT_DEVICE Status prepare() {
    bool has_mapped = false;
    const auto note = [&](const Element& element) {
      link_ = link_ == no_link || link_ == element.link ? element.link : many_links;
      if (element.mapped != nullptr && element.is_on_this_gpu == 0) scope_ = Scope::system;
    };
    WEFT_ROLLED
    for (std::uint32_t index = 0; index < parts_.count; ++index) {
      (element_of(index).mapped != nullptr ? has_mapped : has_queued_) = true;
      note(element_of(index));
    }
    if (has_counter()) note(list_.elements[counter_.element]);
    if (has_counter() && is_counter_mapped()) has_mapped = true;

    Status status = Status::ok;
    if (group_.rank() == 0) {
      // A write to mapped memory must not overtake what the channel has queued.
      const Queue channel = queue();
      const ChannelState& state = channel.state();
      const bool may_post_nothing = !has_mapped && !has_counter() && options_.request != nullptr;
      const std::uint64_t claimed = has_mapped || may_post_nothing ? load_relaxed(&state.claimed) : 0;
      if (may_post_nothing) end_ = claimed;  // If it posts nothing, its request still stands for the earlier ones.
      if (has_mapped && claimed != 0) status = channel.await_done(claimed);
      if (status == Status::ok) status = ask_about_peers(has_mapped ? load_relaxed(&state.loss_seen_at_ns) : 0);
    }
    return share(group_, status);
  }

  [[nodiscard]] WEFT_DEVICE Status ask_about_peers(std::uint64_t loss_seen_at_ns) const {
    if (link_ == no_link) return Status::ok;
    Status status = refusal_of(list_, link_ == many_links ? 0 : link_ + 1, loss_seen_at_ns);
    if (link_ != many_links || status == Status::ok) return status;
    status = Status::ok;
    WEFT_ROLLED
    for (std::uint32_t index = 0; index < parts_.count && status == Status::ok; ++index)
      status = refusal_of(list_, element_of(index).link + 1, loss_seen_at_ns);
    return status;
  }

  WEFT_DEVICE Status move(std::uint32_t index) {
    const Part part = parts_.at(index, list_, counter_);
    const Element& element = list_.elements[part.element];
    const bool is_last = index + 1 == parts_.count;
    if (part.size == 0) return Status::ok;
    if (!spans_grid<Group> && element.mapped != nullptr) {
      // Many small parts go faster side by side, a warp each.
      const bool is_dealt = parts_.count > 1 && part.size <= most_for_a_warp && group_.size() % warp_size == 0;
      if (is_dealt && index % (group_.size() / warp_size) != group_.rank() / warp_size) return Status::ok;
      copy_bytes(element.mapped + part.remote_offset, element.local + part.local_offset, part.size,
                 is_dealt ? group_.rank() % warp_size : group_.rank(), is_dealt ? warp_size : group_.size());
      return Status::ok;
    }

    // In a grid, a tile's place behind the key says which block moves it. So two calls through one key keep their
    // order.
    const std::uint64_t start = element.key_offset + part.remote_offset;
    std::uint64_t tile = start / max_payload;
    std::uint32_t step = 1;
    if constexpr (spans_grid<Group>) {
      step = group_.blocks();
      tile += (group_.block() + step - tile % step) % step;
    }
    Status status = Status::ok;
    WEFT_ROLLED
    for (; tile * max_payload < start + part.size && status == Status::ok; tile += step) {
      const std::uint64_t from = tile * max_payload > start ? tile * max_payload - start : 0;
      const std::uint64_t to =
          (tile + 1) * max_payload - start < part.size ? (tile + 1) * max_payload - start : part.size;
      status = move_tile({part.element, part.local_offset + from, part.remote_offset + from, to - from},
                         is_last && to == part.size);
    }
    return status;
  }

  WEFT_DEVICE Status move_tile(Part tile, bool is_last) {
    const Element& element = list_.elements[tile.element];
    const std::byte* source = element.local + tile.local_offset;
    if (spans_grid<Group> && element.mapped != nullptr) {
      copy_bytes(element.mapped + tile.remote_offset, source, tile.size, group_.rank(), group_.size());
      return Status::ok;
    }
    const bool is_urgent = options_.no_delay && is_last && !has_counter();
    return queue().post(group_, {list_.id, tile.element, tile.remote_offset}, source,
                        static_cast<std::uint32_t>(tile.size), is_urgent ? Stamp::is_urgent : 0, end_);
  }

  /// By one thread of each block.
  WEFT_DEVICE Status arrive(std::uint64_t tag, Status status) {
    const Arrival arrival{list_.arrivals, tag};
    // Relaxed, twice: arriving and leaving publish it to the other blocks' requests.
    if (status != Status::ok) store_relaxed(&list_.cached_status->has_grid_failed, 1);
    const auto outcome = arrival.arrive(status, group_.blocks(), scope_, list_.channels.room_timeout_ns);
    if (!outcome.is_to_sign) return outcome.status;
    status = signal();
    if (status != Status::ok) store_relaxed(&list_.cached_status->has_grid_failed, 1);
    arrival.leave();
    return status;
  }

  /// By one thread, after all the data.
  WEFT_DEVICE Status signal() {
    if (!has_counter()) return Status::ok;
    if (is_counter_mapped()) {
      add_to_mapped(list_.elements[counter_.element], counter_, scope_);
      return Status::ok;
    }
    return post_addition(list_, counter_, options_, end_);
  }

  Group& group_;
  List list_;
  Parts parts_;
  Counter counter_;
  Options options_;
  std::uint64_t end_ = 0;
  std::uint32_t link_ = no_link;
  Scope scope_ = Scope::gpu;
  bool has_queued_ = false;
};

WEFT_DEVICE Status answer(const Options& options, const Request& request) {
  if (options.request != nullptr) *options.request = request;
  return request.status;
}

template <class Group>
WEFT_DEVICE Status carry_out(Group&& group, const List& list, const Parts& parts, const Counter& counter,
                             const Options& options) {
  static_assert(!spans_grid<Group> || std::is_lvalue_reference_v<Group>, "make one Grid, and pass it to every call");
  if (list.elements == nullptr) return answer(options, {0, 0, 0, 0, Status::invalid_argument});
  return answer(options, Operation<std::remove_reference_t<Group>>{group, list, parts, counter, options}.run());
}

/// By one thread.
WEFT_DEVICE Status look_at(const List& list, Request& request) {
  if (request.status != Status::ok || (request.end == 0 && request.grid_tag == 0)) return request.status;
  if (list.elements == nullptr) return Status::invalid_argument;
  const Queue queue{list.channels, request.channel};
  if (request.grid_tag != 0) {
    const bool is_over = Arrival{list.arrivals, request.grid_tag}.is_over();
    // A block that has met a failure may have left the kernel, and then never arrives.
    if (!is_over || load_relaxed(&list.cached_status->has_grid_failed) != 0)
      request.status = refusal_of(list, request.peer_status, 0);
    if (request.status != Status::ok) return request.status;
    if (!is_over) return Status::pending;
    request.grid_tag = 0;
    request.end = load_relaxed(&queue.state().claimed);  // Whatever the other blocks have queued lies before it.
  }
  if (const Status status = queue.test(request.end); status != Status::ok) return status;
  // Relaxed: the device actor announced any loss before it reported its progress, which has been acquired.
  const std::uint64_t loss_seen_at_ns = load_relaxed(&queue.state().loss_seen_at_ns);
  if (loss_seen_at_ns == 0 || refusal_of(list, request.peer_status, loss_seen_at_ns) == Status::ok) return Status::ok;
  return static_cast<Status>(load_relaxed(&list.peer_statuses[request.peer_status].loss));
}

}  // namespace weft::device::detail
