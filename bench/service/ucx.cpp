// UCX's ucp, with each of its interfaces for messages and each set of settings that may win a row.
// Its worker is single-threaded, polls without sleeping and handles no errors, and the pool is registered ahead.
#include "service/backend.hpp"

#ifdef WEFT_BENCH_UCX
#include <ucp/api/ucp.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <sstream>
#include <stdexcept>

namespace weft::bench {
namespace {

enum class Api : std::uint8_t { tags, active, stream };

void require(ucs_status_t status) {
  if (status != UCS_OK) throw std::runtime_error{std::string{"UCX: "} + ucs_status_string(status)};
}

/// Its transports take their settings from the environment alone. No other thread reads that.
void export_settings(const std::string& settings, bool is_set) {
  std::istringstream words{settings};
  for (std::string name, value; std::getline(words >> std::ws, name, '=') >> value;) {
    name.insert(0, "UCX_");
    is_set ? setenv(name.c_str(), value.c_str(), 1) : unsetenv(name.c_str());  // NOLINT(concurrency-mt-unsafe)
  }
}

/// It lasts as long as its process, and so frees nothing.
class UcxEnd final : public Library {
 public:
  UcxEnd(const Place& where, Api api, std::string settings) : Library(where), api_(api) {
    settings.insert(0,
                    where.link == Link::shm ? "TLS=sm " : std::string{"TLS=tcp NET_DEVICES="} + where.interface + ' ');
    export_settings(settings, true);
    ucp_params_t params{};
    params.field_mask = UCP_PARAM_FIELD_FEATURES;
    params.features = api == Api::tags     ? UCP_FEATURE_TAG | UCP_FEATURE_RMA
                      : api == Api::active ? UCP_FEATURE_AM
                                           : UCP_FEATURE_STREAM;
    require(ucp_init(&params, nullptr, &context_));
    const ucp_worker_params_t single_threaded{};
    require(ucp_worker_create(context_, &single_threaded, &worker_));
    export_settings(settings, false);

    ucp_mem_map_params_t memory{};
    memory.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
    memory.address = where.pool.data();
    memory.length = where.pool.size();
    require(ucp_mem_map(context_, &memory, &in_pool_.memh));
    in_pool_.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH;
    if (api == Api::active) set_handler();
  }

  void fill_in(Card& mine) override {
    ucp_address_t* address = nullptr;
    void* key = nullptr;
    std::size_t size = 0;
    require(ucp_worker_get_address(worker_, &address, &size));
    require(ucp_rkey_pack(context_, in_pool_.memh, &key, &mine.key_size));
    if (size > mine.address.size() || mine.key_size > mine.key.size()) require(UCS_ERR_BUFFER_TOO_SMALL);
    std::memcpy(mine.address.data(), address, size);
    std::memcpy(mine.key.data(), key, mine.key_size);
  }

  void connect(const Card& theirs) override {
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address = reinterpret_cast<const ucp_address_t*>(theirs.address.data());
    require(ucp_ep_create(worker_, &params, &peer_));
    if (api_ == Api::tags) require(ucp_ep_rkey_unpack(peer_, theirs.key.data(), &key_));
    remote_ = reinterpret_cast<std::uintptr_t>(theirs.pool);
  }

  void progress() override { ucp_worker_progress(worker_); }

 private:
  struct Posted {
    std::size_t slot;
    std::span<std::byte> bytes;
  };
  struct Arrived {
    void* data;
    bool is_rendezvous;
  };

  [[nodiscard]] const ucp_request_param_t* params_for(std::span<const std::byte> bytes) const {
    return bytes.size() > sizeof(std::uint64_t) ? &in_pool_ : &plain_;  // Only the last word lies elsewhere.
  }

  void send(std::size_t slot, std::span<const std::byte> bytes) override {
    const ucp_request_param_t* params = params_for(bytes);
    requests_[slot] = api_ == Api::tags     ? ucp_tag_send_nbx(peer_, bytes.data(), bytes.size(), 1, params)
                      : api_ == Api::active ? ucp_am_send_nbx(peer_, 0, nullptr, 0, bytes.data(), bytes.size(), params)
                                            : ucp_stream_send_nbx(peer_, bytes.data(), bytes.size(), params);
  }

  void receive(std::size_t slot, std::span<std::byte> bytes) override {
    if (api_ == Api::tags) {
      requests_[slot] = ucp_tag_recv_nbx(worker_, bytes.data(), bytes.size(), 1, ~ucp_tag_t{0}, params_for(bytes));
    } else if (api_ == Api::stream) {
      ucp_request_param_t whole = *params_for(bytes);
      whole.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
      whole.flags = UCP_STREAM_RECV_FLAG_WAITALL;
      requests_[slot] = ucp_stream_recv_nbx(peer_, bytes.data(), bytes.size(), &received_, &whole);
    } else if (arrived_.empty()) {
      posted_.push_back({slot, bytes});
      is_unmatched_[slot] = true;
    } else {
      land({slot, bytes}, arrived_.front());
      if (!arrived_.front().is_rendezvous) ucp_am_data_release(worker_, arrived_.front().data);
      arrived_.pop_front();
    }
  }

  void read(std::size_t slot, const Piece& piece) override {
    requests_[slot] = ucp_get_nbx(peer_, target(piece).data(), piece.size, remote_ + piece.from, key_, &in_pool_);
  }

  void put(std::size_t slot, Pieces pages) override {
    for (const Piece& page : pages) {
      void* request = ucp_put_nbx(peer_, source(page).data(), page.size, remote_ + page.to, key_, &in_pool_);
      UCS_PTR_IS_PTR(request) ? ucp_request_free(request) : require(UCS_PTR_STATUS(request));
    }
    requests_[slot] = ucp_ep_flush_nbx(peer_, &plain_);
  }

  void wait(std::size_t slot) override {
    while (is_unmatched_[slot]) progress();
    void* request = requests_[slot];
    if (!UCS_PTR_IS_PTR(request)) return require(UCS_PTR_STATUS(request));
    ucs_status_t status = UCS_OK;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) progress();
    ucp_request_free(request);
    require(status);
  }

  /// Active messages land in the posted buffers, in order.
  void set_handler() {
    ucp_am_handler_param_t handler{};
    handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                         UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS;
    handler.flags = UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA;
    handler.arg = this;
    handler.cb = [](void* self, const void*, std::size_t, void* data, std::size_t, const ucp_am_recv_param_t* how) {
      return static_cast<UcxEnd*>(self)->on_arrival({data, (how->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0});
    };
    require(ucp_worker_set_am_recv_handler(worker_, &handler));
  }

  ucs_status_t on_arrival(const Arrived& message) {
    if (posted_.empty()) {
      arrived_.push_back(message);
      return UCS_INPROGRESS;
    }
    land(posted_.front(), message);
    posted_.pop_front();
    return message.is_rendezvous ? UCS_INPROGRESS : UCS_OK;
  }

  void land(const Posted& room, const Arrived& message) {
    const auto [slot, bytes] = room;
    is_unmatched_[slot] = false;
    requests_[slot] = nullptr;
    if (message.is_rendezvous) {
      requests_[slot] = ucp_am_recv_data_nbx(worker_, message.data, bytes.data(), bytes.size(), params_for(bytes));
    } else {
      std::memcpy(bytes.data(), message.data, bytes.size());
    }
  }

  Api api_;
  ucp_context_h context_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  ucp_ep_h peer_ = nullptr;
  ucp_rkey_h key_ = nullptr;
  std::uint64_t remote_ = 0;
  ucp_request_param_t plain_{}, in_pool_{};
  std::size_t received_ = 0;
  std::array<void*, slots> requests_{};
  std::array<bool, slots> is_unmatched_{};
  std::deque<Posted> posted_;
  std::deque<Arrived> arrived_;
};

constexpr std::array shm_settings{
    "",
    "MM_FIFO_ELEM_SIZE=256",
    "RNDV_THRESH=16k RNDV_SCHEME=get_zcopy",
    "RNDV_THRESH=16k RNDV_SCHEME=put_zcopy",
    "TLS=posix RNDV_THRESH=inf",
    "TLS=posix RNDV_THRESH=inf MM_SEG_SIZE=33k MM_FIFO_SIZE=32 MM_RX_BUFS_GROW=64",
};
constexpr std::array tcp_settings{
    "",
    "TCP_TX_SEG_SIZE=64k TCP_RX_SEG_SIZE=64k",
    "TCP_TX_SEG_SIZE=1M TCP_RX_SEG_SIZE=1M",
    "TCP_TX_SEG_SIZE=256k TCP_RX_SEG_SIZE=256k RNDV_THRESH=inf ZCOPY_THRESH=8k",
    "TCP_TX_SEG_SIZE=256k TCP_RX_SEG_SIZE=256k RNDV_THRESH=32k RNDV_SCHEME=put_zcopy ZCOPY_THRESH=8k",
    "TCP_TX_SEG_SIZE=256k TCP_RX_SEG_SIZE=256k TCP_PUT_ENABLE=n ZCOPY_THRESH=8k",
};

}  // namespace

void add_ucx(Contenders& all, Link link) {
  for (const std::string settings : link == Link::shm ? shm_settings : tcp_settings) {
    const auto add = [&](Api api, const std::string& name) {
      all.push_back({Family::ucx, name + ", " + (settings.empty() ? "defaults" : settings),
                     [api](const Work& work) { return api == Api::tags || work.has_messages(); },
                     [=](const Place& place) { return std::make_unique<UcxEnd>(place, api, settings); }});
    };
    add(Api::tags, "tags and RMA");
    add(Api::active, "active messages");
    if (settings.find("RNDV_SCHEME") == std::string::npos) add(Api::stream, "stream");
  }
}

}  // namespace weft::bench
#else
void weft::bench::add_ucx(Contenders& /*all*/, Link /*link*/) {}
#endif
