// Running the handshake without a worker, and checking each call that a lane makes.
#include "conformance/lane_pair.hpp"

#include "actors/worker/context_core.hpp"
#include "conformance/example_transport.hpp"
#include "support/lanes.hpp"
#include "transports/connect/acceptor.hpp"
#include "transports/connect/connector.hpp"
#include "transports/net/sockets.hpp"

#ifdef WEFT_TEST_GPU_MEMORY
#include "gpu/support/allocation.hpp"
#endif

namespace weft::test {

using detail::ChunkStatus;
using detail::MemoryKind;

namespace {

const detail::ContextCore& context_core(const Context& context) { return *detail::Internals::core(context); }

}  // namespace

std::vector<std::string> transport_names() {
  register_example_transport();
  return context_core(Context{{{"transports", "tcp"}}}).transports.names();
}

// Memory.

LaneBuffer::LaneBuffer(const Context& context, MemoryKind kind, std::size_t size, Access access) {
  if (kind == MemoryKind::shared) region = context.allocate(size, access);
  if (kind == MemoryKind::heap) {
    heap_.resize(size);
    region = context.register_memory(heap_, access);
  }
#ifdef WEFT_TEST_GPU_MEMORY
  if (kind == MemoryKind::cuda) {
    on_gpu_ = std::make_shared<Allocation>(context, Kind::gpu, size, 0);
    on_gpu_->assign(Bytes(size));
    region = context.register_memory(on_gpu_->span(), access);
  }
#endif
}

Bytes LaneBuffer::contents() const {
#ifdef WEFT_TEST_GPU_MEMORY
  if (on_gpu_) return on_gpu_->contents();
#endif
  return {region.bytes().begin(), region.bytes().end()};
}

void LaneBuffer::assign(const Bytes& bytes) const {
#ifdef WEFT_TEST_GPU_MEMORY
  if (on_gpu_) return on_gpu_->assign(bytes);
#endif
  std::ranges::copy(bytes, region.data());
}

// The sink.

void RecordingSink::check_call() const {
  EXPECT_TRUE(loop_.in_turn()) << "the lane called its sink from inside one of its own functions";
  EXPECT_FALSE(is_closed) << "the lane called its sink after on_closed";
}

bool RecordingSink::on_frame(detail::Bytes frame) {
  check_call();
  EXPECT_FALSE(is_closing || loss) << "a frame came after the lane was closed or lost";
  frames.emplace_back(frame.begin(), frame.end());
  if (then) then();
  return true;
}

void RecordingSink::on_room() {
  check_call();
  ++rooms;
}

void RecordingSink::on_sent(std::uint64_t mark) {
  check_call();
  EXPECT_GE(mark, sent_mark);
  sent_mark = mark;
}

void RecordingSink::on_chunk(detail::Chunk& chunk, ChunkStatus status) {
  check_call();
  auto& mine = static_cast<TestChunk&>(chunk);
  EXPECT_FALSE(mine.status) << "a chunk completed twice";
  EXPECT_FALSE(chunk.is_linked()) << "the lane still has a chunk that it has completed";
  mine.status = status;
  --chunks_in_flight;
  if (then) then();
}

void RecordingSink::on_released(detail::Chunk& chunk) {
  check_call();
  auto& mine = static_cast<TestChunk&>(chunk);
  EXPECT_TRUE(chunk.is_abandoned && !mine.status) << "a chunk was released that was not abandoned, or has completed";
  mine.is_released = true;
}

void RecordingSink::on_lost(const Error& cause) {
  check_call();
  EXPECT_FALSE(loss) << "the peer was lost twice";
  EXPECT_FALSE(cause.message().empty());
  loss = cause;
}

void RecordingSink::on_closed() {
  check_call();
  EXPECT_TRUE(is_closing || loss) << "the lane closed for no reason";
  EXPECT_EQ(chunks_in_flight, 0U) << "the lane closed before all its chunks had completed";
  is_closed = true;
}

// An end.

LaneEnd::LaneEnd(const Settings& settings)
    : context(settings), transports(context_core(context).transports.open_worker(loop)) {
  const detail::ContextCore& core = context_core(context);
  if (core.gpu_support != nullptr)
    gpu_queue = core.gpu_support->open_queue(loop, core.config, detail::Callback::to<&LaneEnd::on_gpu_idle>(this));
}

detail::Environment LaneEnd::environment() {
  const detail::ContextCore& core = context_core(context);
  return {loop, *core.domain, core.config, core.hints, core.gpu_support, gpu_queue.get(), transports, "conformance"};
}

void LaneEnd::start() { lane->start(sink); }

void LaneEnd::close() {
  sink.is_closing = true;
  lane->close();
}

bool LaneEnd::try_send(std::size_t size, std::uint64_t seed, detail::Urgency urgency) {
  std::byte* room = lane->frames()->reserve(size);
  if (room == nullptr) return false;
  fill({room, size}, seed);
  committed_mark = std::max(committed_mark, lane->frames()->commit(urgency));
  return true;
}

TestChunk& LaneEnd::post(const ChunkWay& way, const LaneBuffer& local, const detail::Handle& key,
                         const std::vector<detail::Extent>& extents) {
  TestChunk& chunk = chunks.emplace_back();
  for (const auto& [offset, size] : extents) {
    // An extent that lies outside the remote memory takes local bytes that exist.
    const bool is_inside = detail::fits(offset, size, local.region.size());
    chunk.segments.push_back({local.region.data() + (is_inside ? offset : 0), offset, size});
    chunk.range.bytes += size;
  }
  chunk.range.first = chunk.segments.data();
  chunk.range.count = chunk.segments.size();
  detail::RegionState* region = detail::RegionState::of(detail::Internals::state(local.region).get());
  chunk.local_region = {detail::Ref<detail::RegionState>{region}};
  chunk.regions = chunk.local_region;
  chunk.shared = way.local == MemoryKind::shared ? region : nullptr;
  chunk.location = region->location();
  chunk.direction = way.route.direction;
  chunk.method = way.route.method;
  chunk.path = way.path;
  chunk.key = key;
  ++sink.chunks_in_flight;
  lane->post(chunk);
  return chunk;
}

// The pair.

void LanePair::SetUp() {
  const std::vector<TransportInfo> rows = Context{{{"transports", GetParam() + ",tcp"}}}.transports();
  const TransportInfo& row = *std::ranges::find(rows, GetParam(), &TransportInfo::name);
  ASSERT_TRUE(row.usable || GetParam() != "verbs" || !with_verbs) << row.details.front();
  if (!row.usable) GTEST_SKIP() << GetParam() << " cannot run here: " << row.details.front();
  connect();
}

void FrameLanePair::SetUp() {
  LanePair::SetUp();
  if (a && a->lane && a->lane->frames() == nullptr) GTEST_SKIP() << GetParam() << " carries no frames";
}

void LanePair::TearDown() { disconnect(); }

void LanePair::disconnect() {
  for (LaneEnd* end : {a.get(), b.get()}) {
    if (end != nullptr && end->lane) end->close();
  }
  const auto is_closed = [](const std::unique_ptr<LaneEnd>& end) { return !end || !end->lane || end->sink.is_closed; };
  EXPECT_TRUE(drive_until([&] { return is_closed(a) && is_closed(b); })) << "a lane never closed";
  for (LaneEnd* end : {a.get(), b.get()}) {
    if (end == nullptr) continue;
    end->lane.reset();
    end->chunks.clear();
  }
  buffers_.clear();
  a.reset();
  b.reset();
}

void LanePair::handshake() {
  disconnect();
  // With tcp allowed, the handshake also ends for a transport that carries no frames.
  const Settings settings{{"transports", GetParam() + ",tcp"}, {"log", "off"}};
  a = std::make_unique<LaneEnd>(settings);
  b = std::make_unique<LaneEnd>(settings);

  detail::ConnectionCounts counts;
  detail::Fd socket = detail::listen_tcp(detail::resolve({"127.0.0.1", 0}).front());
  const std::string address = detail::Address::local_of(socket.get()).text();
  std::optional<Result<detail::Connection>> near;
  std::optional<detail::Connection> far;
  const detail::Acceptor acceptor{b->environment(), context_core(b->context).authenticator, counts, std::move(socket),
                                  [&](detail::Connection connection) { far = std::move(connection); }};
  std::unique_ptr<detail::Connector> connector;
  connector = std::make_unique<detail::Connector>(a->environment(), context_core(a->context).authenticator, counts,
                                                  address, std::nullopt, [&](Result<detail::Connection> outcome) {
                                                    near = std::move(outcome);
                                                    connector.reset();
                                                  });
  if (!drive_until([&] { return near && (!*near || far); }) || !near) throw std::runtime_error{"the handshake hangs"};
  const auto keep_lane = [](LaneEnd& end, detail::Connection connection) {
    for (std::unique_ptr<detail::Lane>& lane : connection.lanes) {
      if (lane->capabilities().name == GetParam()) end.lane = std::move(lane);
    }
    if (!end.lane)
      throw std::runtime_error{"another lane stands in: " + ::testing::PrintToString(connection.fallbacks)};
  };
  keep_lane(*a, std::move(*near).value());
  if (far) keep_lane(*b, std::move(*far));
}

void LanePair::connect() {
  handshake();
  a->start();
  b->start();
}

bool LanePair::drive_until(const std::function<bool()>& is_done, std::initializer_list<LaneEnd*> ends) {
  const std::vector<LaneEnd*> driven = ends.size() != 0 ? std::vector(ends) : std::vector{a.get(), b.get()};
  for (const auto limit = detail::time_after(patience); !is_done();) {
    if (detail::Clock::now() > limit) return false;
    bool has_worked = false;
    for (LaneEnd* end : driven) has_worked |= end->loop.turn();
    // Sleeping arms the pollers, so that the lanes' wake-ups are exercised too.
    for (LaneEnd* end : driven) {
      if (!has_worked) has_worked = end->loop.sleep(detail::time_after(100us));
    }
  }
  return true;
}

void LanePair::settle(std::initializer_list<LaneEnd*> ends) {
  unsigned rounds = 0;
  EXPECT_TRUE(drive_until([&] { return ++rounds > 50; }, ends));
}

ChunkStatus LanePair::outcome(const TestChunk& chunk) {
  EXPECT_TRUE(drive_until([&] { return chunk.status.has_value(); })) << "a chunk never completed";
  return chunk.status.value_or(ChunkStatus::failed);
}

void LanePair::for_each_way(const std::function<void(const ChunkWay&)>& body) {
  const detail::Capabilities lane = limits();
  std::vector<ChunkWay> ways;
  for (const detail::Route& route : lane.routes) {
    // A conditional route needs more than the kinds of memory to be right, and that is for its lane's own tests.
    if (route.is_conditional) continue;
    constexpr std::array kinds{MemoryKind::heap, MemoryKind::shared, MemoryKind::cuda};
    for (const MemoryKind local : kinds) {
      for (const MemoryKind remote : kinds) {
        // GPU memory is tried only on lanes that are made for it. On the others it depends on the hardware.
        const bool has_gpu = local == MemoryKind::cuda || remote == MemoryKind::cuda;
        if (!route.local.has(local) || !route.remote.has(remote) || (has_gpu && a->lane->frames() != nullptr)) continue;
        for (std::uint32_t path = 0; path < lane.paths.size(); ++path) {
          const detail::Path& each = lane.paths[path];
          if (each.is_up && each.rank >= route.first_rank && each.rank < route.end_rank)
            ways.push_back({route, local, remote, path});
        }
      }
    }
  }
  ASSERT_FALSE(ways.empty()) << "the lane has no route";
  for (const ChunkWay& way : ways) {
    SCOPED_TRACE(detail::concat(way.route.name, way.is_write() ? " writes from " : " reads into ",
                                detail::Location{way.local}.name(), ", with ", detail::Location{way.remote}.name(),
                                " at the peer, on path ", way.path));
    await_path(way);
    body(way);
    if (HasFailure()) return;
  }
}

void LanePair::await_path(const ChunkWay& way) {
  EXPECT_TRUE(drive_until([&] { return limits().paths[way.path].is_up; })) << "the path stays down";
}

LaneBuffer& LanePair::buffer(const LaneEnd& end, MemoryKind kind, std::size_t size, Access access) {
  return buffers_.emplace_back(end.context, kind, size, access);
}

}  // namespace weft::test
