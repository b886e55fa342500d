// The C API's contexts, memory, workers and listeners.
#include "handles.hpp"

using namespace weft;
using namespace weft::c;

namespace {

static_assert(WEFT_MAX_KEY_SIZE == Key::max_size);
static_assert(Access{WEFT_READ} == Access::read && Access{WEFT_WRITE} == Access::write);

Access access_of(std::uint32_t bits) {
  if (bits > (WEFT_READ | WEFT_WRITE))
    refuse("the access " + std::to_string(bits) + " is not made of WEFT_READ and WEFT_WRITE");
  return static_cast<Access>(bits);
}

void copy_key(const Key& key, void* room, std::size_t* size) {
  required(size, "the place for the key's size");
  std::ranges::copy(key, static_cast<std::byte*>(required(room, "the place for the key")));
  *size = key.size();
}

}  // namespace

const char* weft_version() {
  return version().data();
}  // NOLINT(bugprone-suspicious-stringview-data-usage): a literal.

weft_error* weft_context_new(const char* const* settings, weft_context** context) {
  return give(context, [&] {
    Settings all;
    for (; settings != nullptr && *settings != nullptr; settings += 2) {
      if (settings[1] == nullptr) refuse(std::string{"the setting "} + settings[0] + " has no value after it");
      all.set(settings[0], settings[1]);
    }
    return Context{all};
  });
}
void weft_context_free(weft_context* context) { delete context; }

weft_error* weft_allocate(const weft_context* context, size_t size, uint32_t access, weft_region** region) {
  return give(region, [&] { return required(context, "the context")->allocate(size, access_of(access)); });
}
weft_error* weft_register(const weft_context* context, void* data, size_t size, uint32_t access, weft_region** region) {
  return give(region,
              [&] { return required(context, "the context")->register_memory({data, size}, access_of(access)); });
}
void* weft_region_data(const weft_region* region) { return region != nullptr ? region->data() : nullptr; }
size_t weft_region_size(const weft_region* region) { return region != nullptr ? region->size() : 0; }
weft_error* weft_region_key(const weft_region* region, void* key, size_t* key_size) {
  return guarded([&] { copy_key(required(region, "the region")->key(), key, key_size); });
}
void weft_region_free(weft_region* region) { delete region; }

weft_error* weft_grant_new(const weft_region* region, size_t offset, size_t size, uint32_t access, weft_grant** grant) {
  return give(grant, [&] { return required(region, "the region")->grant(offset, size, access_of(access)); });
}
weft_error* weft_grant_key(const weft_grant* grant, void* key, size_t* key_size) {
  return guarded([&] { copy_key(required(grant, "the grant")->key(), key, key_size); });
}
weft_future* weft_revoke(weft_grant* grant) {
  return started([&] { return required(grant, "the grant")->revoke(); });
}
void weft_grant_free(weft_grant* grant) { delete grant; }

weft_error* weft_import_key(const weft_context* context, const void* key, size_t key_size, weft_remote** remote) {
  return give(remote,
              [&] { return required(context, "the context")->import_key({required(key, "the key"), key_size}); });
}
size_t weft_remote_size(const weft_remote* remote) { return remote != nullptr ? remote->size() : 0; }
void weft_remote_free(weft_remote* remote) { delete remote; }

weft_error* weft_worker_new(const weft_context* context, uint32_t flags, weft_worker** worker) {
  return give(worker, [&] {
    if (flags > (WEFT_INLINE | WEFT_KEEP_WAITING))
      refuse("the flags " + std::to_string(flags) + " have an unknown bit");
    WorkerOptions options;
    if ((flags & WEFT_INLINE) != 0) options.mode = Mode::inline_progress;
    if ((flags & WEFT_KEEP_WAITING) != 0) options.on_peer_loss = OnPeerLoss::keep_waiting;
    return Worker{*required(context, "the context"), options};
  });
}
bool weft_worker_progress(const weft_worker* worker) {
  bool has_worked = false;
  weft_error_free(guarded([&] { has_worked = worker != nullptr && worker->progress(); }));
  return has_worked;
}
weft_error* weft_worker_descriptor(const weft_worker* worker, int* descriptor) {
  return guarded([&] {
    required(descriptor, "the place for the descriptor");
    *descriptor = required(worker, "the worker")->descriptor();
  });
}
weft_error* weft_worker_arm(const weft_worker* worker) {
  return guarded([&] { required(worker, "the worker")->arm(); });
}
void weft_worker_free(weft_worker* worker) { delete worker; }

weft_error* weft_listen(const weft_worker* worker, const char* address, weft_listener** listener) {
  return give(listener, [&] { return required(worker, "the worker")->listen(required(address, "the address")); });
}
const char* weft_listener_address(const weft_listener* listener) {
  return listener != nullptr ? listener->own_address.c_str() : "";
}
void weft_listener_free(weft_listener* listener) {
  if (listener != nullptr) weft_error_free(guarded([&] { listener->close(); }));
  delete listener;
}
void weft_endpoint_free(weft_endpoint* endpoint) { delete endpoint; }
