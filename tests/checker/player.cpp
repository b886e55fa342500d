// A peer poisons a buffer the moment that its future ends. So a put that reads its source too late carries poison to
// the pool, and a read that lands too late spoils the poison.
#include "checker/player.hpp"

#include "checker/stamps.hpp"

#include <cstring>
#include <numeric>

namespace weft::checker {
namespace {

class HostMemory final : public Memory {
 public:
  HostMemory(const Context& context, MemoryKind kind, std::size_t size) : heap_(kind == MemoryKind::heap ? size : 0) {
    region = heap_.empty() ? context.allocate(size) : context.register_memory(heap_);
  }
  ~HostMemory() override { region.release(); }

 private:
  std::vector<std::byte> heap_;
};

KeyBytes bytes_of_key(const auto& key) {
  KeyBytes bytes;
  for (const std::byte byte : key) bytes.push_back(byte);
  return bytes;
}

}  // namespace

std::unique_ptr<Memory> host_memory(const Context& context, MemoryKind kind, std::size_t size) {
  return std::make_unique<HostMemory>(context, kind, size);
}

Player::Player(Surroundings& surroundings, const Part& part, const Settings& settings, Mode mode)
    : surroundings_(surroundings),
      block_size_(part.block_size),
      context_(settings),
      worker_(std::in_place, context_, WorkerOptions{.mode = mode, .on_peer_loss = OnPeerLoss::keep_waiting}) {
  if (part.node == owner) {
    const MemoryKind kind = part.memory == MemoryKind::allocated ? part.memory : MemoryKind::heap;
    counters_ = host_memory(context_, kind, Stamps{}.size() * sizeof(std::uint64_t));
    next_note_ = worker_->next_note();
    return;
  }
  local_ = surroundings_.make_memory(context_, part.memory, buffers_.size() * most_blocks_in_move * block_size_);
  for (std::size_t index = 0; index < buffers_.size(); ++index)
    buffers_[index].first_block = index * most_blocks_in_move;
}

void Player::obey(const Order& order) {
  last_order_ = order.number;
  const bool is_move = order.verb == Verb::put || order.verb == Verb::read;
  Buffer* buffer = is_move ? &prepare(order) : nullptr;
  if (order.stop_after != Duration{}) surroundings_.stop_after(order.stop_after);
  Report report{.number = order.number};
  Future<void> future = is_move ? move(order, *buffer) : begin(order, report);
  if (!future.valid()) return send(report);
  if (order.timeout != Duration{}) future.timeout(order.timeout);
  running_.push_back({order.number, std::move(future), buffer, order.verb == Verb::read});
}

/// Gives no future if the order is done, and `report` filled in.
Future<void> Player::begin(const Order& order, Report& report) {
  switch (order.verb) {
    case Verb::share_counters:
      report.key_bytes = bytes_of_key(counters_->region.key());
      break;
    case Verb::renew:
      renew(order);
      report.key_bytes = bytes_of_key(pool_->region.key());
      break;
    case Verb::grant:
      report.key_bytes = grant(order);
      break;
    case Verb::revoke:
      return std::visit([](auto& held) { return held.revoke(); }, grants_.at(order.subject));
    case Verb::write:
      for (const std::size_t block : order.blocks) write_block(*pool_, block, block, order.number);
      break;
    case Verb::look:
      look(order.blocks, report);
      break;
    case Verb::await_counter:
      awaited_counters_.emplace_back(Signalled{order.subject, order.blocks},
                                     worker_->wait_counter(counters_->region.slice(order.subject * 8UL, 8), 1));
      break;
    case Verb::cut:
      for (const auto& [peer, end] : std::exchange(peers_, {})) peer.close().cancel();
      break;
    case Verb::connect:
      return connect(order.leaving);
    case Verb::notify: {
      const Signalled note{order.number, {}};
      return endpoint_.notify({&note, sizeof note},
                              order.must_be_visible ? Completion::visible_at_target : Completion::source_reusable);
    }
    case Verb::flush:
      return endpoint_.flush();
    case Verb::cancel:
      for (Running& running : running_) {
        if (running.number == order.subject) running.future.cancel();
      }
      break;
    case Verb::audit:
      for (Buffer& buffer : buffers_) audit(buffer);
      break;
    default:
      break;
  }
  return {};
}

void Player::poll() {
  if (counters_) poll_signals();
  poll_peers();
  running_.remove_if([&](Running& running) {
    if (!running.future.ready()) return false;
    conclude(running);
    return true;
  });
}

void Player::conclude(Running& running) {
  const Result<void> outcome = running.future.result();
  Report report{.number = running.number};
  if (Buffer* buffer = running.buffer) {
    std::size_t place = buffer->first_block;
    for (const std::size_t block : buffer->blocks) {
      if (running.is_read) report.seen.at(block) = read_block(*local_, place, block, /*skips_zeroes=*/!outcome);
      write_block(*local_, place++, block, poison);
    }
    buffer->is_busy = false;
  }
  send(report, outcome.failure());
}

void Player::send(Report report, const Error& failure) {
  report.last_order = last_order_;
  if (failure) {
    report.failure = static_cast<Errc>(failure.code().value());
    report.is_outcome_unknown = failure.is_outcome_unknown();
    for (const char letter : std::string_view{failure.message()}.substr(0, 240)) report.message.push_back(letter);
  }
  surroundings_.report(report);
}

void Player::write_block(Memory& memory, std::size_t place, std::size_t block, Number number) const {
  stamp(memory.view(place * block_size_, block_size_), block, number);
  memory.commit(place * block_size_, block_size_);
}

Stamps Player::read_block(Memory& memory, std::size_t place, std::size_t block, bool skips_zeroes) const {
  return stamps_in(memory.view(place * block_size_, block_size_), block, skips_zeroes);
}

// As the owner.

void Player::renew(const Order& order) {
  if (pool_ && order.memory == pool_kind_ && pool_kind_ != MemoryKind::allocated) {
    const std::span<std::byte> bytes = pool_->region.bytes();
    pool_->region.release();
    pool_->region = context_.register_memory(bytes);
  } else {
    pool_.reset();
    pool_ = surroundings_.make_memory(context_, order.memory, pool_blocks * block_size_);
  }
  pool_kind_ = order.memory;
  for (const std::size_t block : order.blocks) write_block(*pool_, block, block, order.number);
}

KeyBytes Player::grant(const Order& order) {
  const Region& pool = pool_->region;
  auto& held = grants_[order.number];
  if (order.form == Form::pages) {
    held = PageGrant{PageTable{pool, block_size_}[order.blocks], Access::read_write};
  } else {
    held = pool.grant(order.blocks[0] * block_size_, order.blocks.size() * block_size_, Access::read_write);
  }
  return std::visit([](const auto& made) { return bytes_of_key(made.key()); }, held);
}

void Player::look(const Blocks& blocks, Report& report) {
  for (const std::size_t block : blocks) report.seen.at(block) = read_block(*pool_, block, block);
}

void Player::poll_signals() {
  const auto tell = [&](const Signalled& signalled) {
    Report report{.kind = Report::Kind::signalled, .number = signalled.number};
    look(signalled.blocks, report);
    send(report);
  };
  for (; next_note_.ready(); next_note_ = worker_->next_note()) {
    const Note note = next_note_.get();
    Signalled signalled{};
    std::memcpy(&signalled, note.bytes().data(), std::min(note.bytes().size(), sizeof signalled));
    tell(signalled);
  }
  awaited_counters_.remove_if([&](auto& awaited) {
    if (!awaited.second.ready()) return false;
    for (auto times = awaited.second.get(); times != 0; --times) tell(awaited.first);
    return true;
  });
}

void Player::poll_peers() {
  peers_.remove_if([&](auto& peer) {
    if (!peer.second.ready()) return false;
    const Result<void> end = peer.second.result();
    if (!end && end.error() != Errc::closed && end.error() != Errc::peer_lost)
      send({.kind = Report::Kind::broke}, end.failure());
    return true;
  });
}

// As a peer.

Future<void> Player::connect(Leaving leaving) {
  const Endpoint old = std::exchange(endpoint_, {});
  if (old && leaving == Leaving::close) old.close();
  if (old && leaving == Leaving::cut) old.close().cancel();
  return surroundings_.dial().then([this](Endpoint made) { endpoint_ = std::move(made); });
}

Player::Buffer& Player::prepare(const Order& order) {
  // The one that has rested longest, in which a late landing has had most time to show.
  Buffer& buffer = *std::ranges::min_element(
      buffers_, {}, [](const Buffer& each) { return std::pair{each.is_busy, each.last_move}; });
  audit(buffer);
  buffer = {buffer.first_block, true, order.number, order.blocks};
  std::size_t place = buffer.first_block;
  for (const std::size_t block : order.blocks) {
    if (order.verb == Verb::put) {
      write_block(*local_, place, block, order.number);
    } else {
      std::ranges::fill(local_->view(place * block_size_, block_size_), std::byte{0});
      local_->commit(place * block_size_, block_size_);
    }
    ++place;
  }
  return buffer;
}

Future<void> Player::move(const Order& order, const Buffer& buffer) {
  const Signal signal = signal_of(order);
  const auto post = [&](const auto&... sides) {
    if (order.verb == Verb::read) return endpoint_.read(sides..., signal);
    return endpoint_.put(sides..., signal,
                         order.must_be_visible ? Completion::visible_at_target : Completion::source_reusable);
  };
  const Region& local = local_->region;
  const std::size_t count = order.blocks.size();
  if (order.form == Form::pages) {
    std::vector<std::uint32_t> pages(count);
    std::iota(pages.begin(), pages.end(), static_cast<std::uint32_t>(buffer.first_block));
    const RemotePageTable theirs = order.is_table_key
                                       ? context_.import_table(order.key_bytes)
                                       : RemotePageTable{context_.import_key(order.key_bytes), block_size_};
    return post(PageTable{local, block_size_}[pages], theirs[order.places]);
  }
  const RemoteRegion remote = count == 0 ? RemoteRegion{} : context_.import_key(order.key_bytes);
  if (order.form == Form::single) {
    const Slice here = local.slice(buffer.first_block * block_size_, count * block_size_);
    const RemoteSlice there = remote.slice(order.places[0] * block_size_, here.size());
    return order.number % 2 == 0 ? post(here, there) : post(here.bytes(), there);
  }
  std::vector<Element> list;
  list.reserve(count);
  for (std::size_t index = 0; index < count; ++index) {
    list.emplace_back(local.slice((buffer.first_block + index) * block_size_, block_size_),
                      remote.slice(order.places[index] * block_size_, block_size_));
  }
  return post(std::span<const Element>{list});
}

Signal Player::signal_of(const Order& order) const {
  if (order.signal == SignalKind::none) return {};
  if (order.signal == SignalKind::counter)
    return Signal::add(context_.import_key(order.counters).slice(order.number * 8UL, 8));
  const Signalled note{order.number, order.verb == Verb::put ? order.blocks : Blocks{}};
  return Signal::note({&note, sizeof note});
}

void Player::audit(Buffer& buffer) {
  if (buffer.is_busy) return;
  std::size_t place = buffer.first_block;
  for (const std::size_t block : buffer.blocks) {
    if (read_block(*local_, place++, block) != Stamps{}.set(poison))
      send({.kind = Report::Kind::spoiled, .number = buffer.last_move});
  }
}

}  // namespace weft::checker
