// The word on the GPU, and the queue pair that reads it.
#include "transports/verbs/gpu_flush.hpp"

#include "engine/support/text.hpp"

namespace weft::detail::verbs {
namespace {
constexpr unsigned word_rights = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
}  // namespace

void GpuFlush::run() {
  if (!Gpus::get()->allows_rdma(device_))
    make_error(Errc::unreachable, "GPU ", device_, " has no GPUDirect RDMA").raise();
  memory_ = Gpus::get()->allocate_shareable(device_, 1);
  word_ = card_->register_memory(memory_->base, 1, word_rights | IBV_ACCESS_LOCAL_WRITE, memory_.get());
  start_over(path_);
  binds_windows_ = card_->windows().has_windows() && attempt([&] { try_window(); });
  // Peers can write even if this fails, and `flush` tries again.
  if (!loopback_) static_cast<void>(attempt([&] { connect(); }));
}

void GpuFlush::start_over(const PathRecord& path) {
  if (const std::uint64_t events = card_->port_events(); std::exchange(port_events_, events) != events)
    ports_tried_.reset();
  ports_tried_.set(path.port);
  loopback_.reset();
  obstacle_ = last_failure_ = {};
  path_ = path;
  if (path.local.fabric != Fabric::infiniband) return;
  path_.pkey_index = find_own_pkey_index(card_->context(), path.port);
  if (path_.pkey_index >= 0) return;
  obstacle_ = make_error(Errc::unreachable, path.local.name.text(), " cannot flush its writes to GPU ", device_,
                         ", since a limited member of a partition does not hear itself. Make it a full member of any "
                         "partition, in the subnet manager");
}

void GpuFlush::connect() {
  if (obstacle_) obstacle_.raise();
  ibv_context* context = card_->context();
  // The path may be about to be retired, and a request on it would find that out only by a time-out.
  PortDescription port;
  port.number = path_.port;
  port.address = path_.local;
  ibv_port_attr now{};  // NOLINT(bugprone-invalid-enum-default-initialization): the call fills it.
  if (ibv_query_port(context, path_.port, &now) != 0 || now.state != IBV_PORT_ACTIVE || now.lid != path_.local.lid ||
      find_gid_index(context, port) < 0)
    make_error(Errc::unreachable, "port ", path_.local.name.text(), " is down, or has another address").raise();
  completions_ = own(ibv_create_cq(context, 4, nullptr, nullptr, 0), context, "make a completion queue");
  ibv_qp_init_attr attributes{};
  attributes.qp_context = &async_state_;
  attributes.send_cq = attributes.recv_cq = completions_.get();
  attributes.cap = {4, 1, 1, 1, 0};
  Owned<ibv_qp> pair = create_qp(card_->domain(), attributes);
  path_.remote = path_.local;
  const QpAddress itself{.number = pair->qp_num, .max_reads = 1};
  connect_qp(pair.get(), path_, itself, itself, word_rights);
  loopback_ = std::move(pair);
}

void GpuFlush::try_window() {
  const Registration under =
      card_->register_memory(memory_->base, 1, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND, memory_.get());
  const auto window = own(ibv_alloc_mw(card_->domain(), IBV_MW_TYPE_2), card_->context(), "make a memory window");
  const RemoteAddress place{under.address_of(memory_->base), ibv_inc_rkey(window->rkey)};
  connect();
  ibv_send_wr request{};
  request.opcode = IBV_WR_BIND_MW;
  request.bind_mw = {window.get(), place.key, {under.region.get(), place.address, 1, word_rights}};
  perform(request);
  write_and_read(place);
}

void GpuFlush::write_and_read(RemoteAddress place) {
  ibv_sge byte = card_->flush_landing();
  ibv_send_wr read{};
  read.opcode = IBV_WR_RDMA_READ;
  read.sg_list = &byte;
  read.num_sge = 1;
  read.wr.rdma = {place.address, place.key};
  ibv_send_wr write = read;
  write.opcode = IBV_WR_RDMA_WRITE;
  write.next = &read;
  perform(write);
}

/// It may have one more behind it.
void GpuFlush::perform(ibv_send_wr request) {
  (request.next != nullptr ? *request.next : request).send_flags = IBV_SEND_SIGNALED;
  ibv_send_wr* refused = nullptr;
  ibv_wc completion{};
  bool has_ended = false;
  const Clock::time_point late = time_after(std::chrono::milliseconds{1});
  const auto is_over = [&] {
    has_ended = ibv_poll_cq(completions_.get(), 1, &completion) == 1;
    if (has_ended || Clock::now() < late) return has_ended;
    card_->read_events();
    return card_->port_events() != port_events_;
  };
  if (ibv_post_send(loopback_.get(), &request, &refused) == 0) static_cast<void>(await_card(is_over));
  if (has_ended && completion.status == IBV_WC_SUCCESS) return;
  loopback_.reset();
  make_error(Errc::unreachable, path_.local.name.text(), " cannot reach GPU ", device_,
             " over a queue pair to itself, which flushes its writes: ",
             has_ended ? ibv_wc_status_str(completion.status) : "no answer")
      .raise();
}

Error GpuFlush::obstacle(const PathRecord& path) {
  // Rails learn of an event a little later, so the path that came with it may still have had the old address.
  const auto address = [](const PathRecord& of) { return std::tie(of.gid_index, of.local.gid, of.local.lid); };
  if (card_->port_events() != port_events_ || (path.port == path_.port && address(path) != address(path_)) ||
      ((obstacle_ || last_failure_) && !ports_tried_[path.port]))
    start_over(path);
  return obstacle_;
}

Error GpuFlush::flush(const PathRecord& path) {
  if (obstacle(path)) return obstacle_;
  // A try that fails may hold the worker up for a second.
  constexpr std::chrono::seconds pause{10};
  if (last_failure_ && Clock::now() < pauses_until_) return last_failure_;
  if (last_failure_) start_over(path);
  last_failure_ = attempt([&] {
                    if (!loopback_) connect();
                    write_and_read(word());
                  }).failure();
  if (!last_failure_) return Gpus::get()->flush_rdma_writes(device_);
  pauses_until_ = time_after(pause);
  return last_failure_;
}

}  // namespace weft::detail::verbs
