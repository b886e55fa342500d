// Weft's C API, for C, Rust, Go and any other language that can call C. docs/c.md has the rules and a sample.
//
// Each function is the C++ one of the same name, with the same guarantees. Any thread may call.
//
// ABI:       a program that was linked with libweft-c.so.1 runs with every later one. Functions and codes are added,
//            and none changes. Nor does the layout of the two structures.
// Ownership: each handle that a function gives out is freed once, by its `_free`, which also takes NULL. Handles may be
//            freed in any order. Arguments may be freed when a call returns, but for the bytes that an operation moves.
// Errors:    a function that returns a `weft_error*` gives NULL on success, and otherwise leaves its results alone.
//            An operation reports every error through its future.
#pragma once

// NOLINTBEGIN(modernize-*,readability-identifier-naming): this is C.
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct weft_error weft_error;
typedef struct weft_context weft_context;
typedef struct weft_worker weft_worker;
typedef struct weft_listener weft_listener;
typedef struct weft_endpoint weft_endpoint;
typedef struct weft_region weft_region;
typedef struct weft_grant weft_grant;
typedef struct weft_remote weft_remote;
typedef struct weft_future weft_future;

/// Such as "0.1.0".
const char* weft_version(void);

// Errors.

/// The values of `weft::Errc`.
enum {
  WEFT_OK = 0,
  WEFT_INVALID_ARGUMENT = 1,
  WEFT_INVALID_SETTING = 2,
  WEFT_OUT_OF_BOUNDS = 3,
  WEFT_LENGTH_MISMATCH = 4,
  WEFT_MISALIGNED = 5,
  WEFT_ACCESS_DENIED = 6,
  WEFT_MIXED_MEMORY = 7,
  WEFT_INVALID_KEY = 8,
  WEFT_WRONG_PEER = 9,
  WEFT_STALE_KEY = 10,
  WEFT_REVOKED = 11,
  WEFT_TRUNCATED = 12,
  WEFT_WITHDRAWN = 13,
  WEFT_CANCELLED = 14,
  WEFT_TIMED_OUT = 15,
  WEFT_CLOSED = 16,
  WEFT_PEER_LOST = 17,
  WEFT_CONNECTION_REFUSED = 18,
  WEFT_UNREACHABLE = 19,
  WEFT_ADDRESS_UNAVAILABLE = 20,
  WEFT_PROTOCOL_ERROR = 21,
  WEFT_LIMIT_EXCEEDED = 22,
  WEFT_OUT_OF_RESOURCES = 23,
  WEFT_FALLBACK_FORBIDDEN = 24,
  WEFT_WOULD_DEADLOCK = 25,
  WEFT_EXCEPTION = 26,
  WEFT_GPU_FAILURE = 27,
  WEFT_OUTCOME_UNKNOWN = 28,
};

/// `WEFT_OK` for NULL.
int weft_error_code(const weft_error* error);
/// It lasts as long as the error.
const char* weft_error_message(const weft_error* error);
/// Whether the message, signal or atomic may take effect in spite of this failure.
bool weft_error_is_outcome_unknown(const weft_error* error);
void weft_error_free(weft_error* error);

// Futures. One thread at a time uses a future. A NULL one has failed with `WEFT_OUT_OF_RESOURCES`, so needs no check.

/// Whether it has completed. Drives no worker.
bool weft_future_ready(const weft_future* future);
/// Waits at most so long, or without a limit if that is negative, and says whether it has completed. The operation
/// goes on either way. Waiting drives inline workers.
bool weft_future_wait(weft_future* future, int64_t nanoseconds);
/// The operation fails with `WEFT_CANCELLED` once nothing can touch its bytes, unless it finishes first.
void weft_future_cancel(weft_future* future);
/// The same after so long, with `WEFT_TIMED_OUT`.
void weft_future_timeout(weft_future* future, uint64_t nanoseconds);

/// Asks for one call of `callback` on completion, on the thread that drives the worker. Returns false, and never calls,
/// if the future has completed or is watched already. The callback may start operations and free the future, which
/// stays valid during the call even if it was freed before. With no memory for this, the operation is cancelled.
bool weft_future_watch(weft_future* future, void (*callback)(weft_future* future, void* argument), void* argument);

// These five wait for the future. After a failure the last four give 0 or NULL, but for the size of a truncated
// message.
/// NULL on success. It belongs to the future.
const weft_error* weft_future_error(weft_future* future);
/// A message's tag, a counter's value, or what an atomic's word held before.
uint64_t weft_future_value(weft_future* future);
/// Of a message or a note.
size_t weft_future_size(weft_future* future);
/// Of a note. They belong to the future.
const void* weft_future_bytes(weft_future* future);
/// A new handle for the peer that was connected or accepted, or that sent the message or note.
weft_endpoint* weft_future_endpoint(weft_future* future);

/// Does not cancel the operation, so its bytes are still in use.
void weft_future_free(weft_future* future);

// Contexts and memory.

/// `settings` is NULL, or names and values in turns with a NULL last: `{"transports", "tcp", NULL}`.
weft_error* weft_context_new(const char* const* settings, weft_context** context);
void weft_context_free(weft_context* context);

/// What a key lets a peer do, as bits.
enum { WEFT_READ = 1, WEFT_WRITE = 2 };
/// No key is longer.
enum { WEFT_MAX_KEY_SIZE = 256 };

/// Zeroed memory that peers on this host can map.
weft_error* weft_allocate(const weft_context* context, size_t size, uint32_t access, weft_region** region);
/// The caller's memory, on the host or on a GPU. It must outlast the region and its operations.
weft_error* weft_register(const weft_context* context, void* data, size_t size, uint32_t access, weft_region** region);
void* weft_region_data(const weft_region* region);
size_t weft_region_size(const weft_region* region);
/// `key` has room for `WEFT_MAX_KEY_SIZE` bytes.
weft_error* weft_region_key(const weft_region* region, void* key, size_t* key_size);
/// Ends its key and grants at once.
void weft_region_free(weft_region* region);

/// A key for part of a region, until it is revoked. The peer sees that part as a whole region.
weft_error* weft_grant_new(const weft_region* region, size_t offset, size_t size, uint32_t access, weft_grant** grant);
weft_error* weft_grant_key(const weft_grant* grant, void* key, size_t* key_size);
/// Completes when nothing more can land or be read through the grant.
weft_future* weft_revoke(weft_grant* grant);
/// Revokes it without waiting.
void weft_grant_free(weft_grant* grant);

/// Opens a peer's key. Needs no connection.
weft_error* weft_import_key(const weft_context* context, const void* key, size_t key_size, weft_remote** remote);
size_t weft_remote_size(const weft_remote* remote);
void weft_remote_free(weft_remote* remote);

// Workers and connections.

/// Flags for a worker. Without any it owns a thread, which runs the callbacks.
enum {
  WEFT_INLINE = 1,        ///< It runs only in `weft_worker_progress`, and while a thread waits for a future.
  WEFT_KEEP_WAITING = 2,  ///< For a server: a wait that names no source does not fail when the last peer is lost.
};

weft_error* weft_worker_new(const weft_context* context, uint32_t flags, weft_worker** worker);
/// Drives an inline worker once without blocking, and says whether there was work.
bool weft_worker_progress(const weft_worker* worker);
/// For an event loop: a descriptor that is readable when an inline worker needs `weft_worker_progress`. It belongs to
/// the worker.
weft_error* weft_worker_descriptor(const weft_worker* worker, int* descriptor);
/// Call this last before each sleep on that descriptor.
weft_error* weft_worker_arm(const weft_worker* worker);
/// Fails its unfinished operations with `WEFT_CLOSED`, and ends its connections.
void weft_worker_free(weft_worker* worker);

/// `address` is `host:port`. Port 0 picks one.
weft_error* weft_listen(const weft_worker* worker, const char* address, weft_listener** listener);
/// For peers to connect to. It lasts as long as the listener.
const char* weft_listener_address(const weft_listener* listener);
weft_future* weft_accept(const weft_listener* listener);
/// Frees the port, and closes the endpoints that nobody has accepted.
void weft_listener_free(weft_listener* listener);

weft_future* weft_connect(const weft_worker* worker, const char* address);
/// Completes when all earlier puts, reads, signals and atomics are done at the peer, and earlier messages are there.
weft_future* weft_flush(const weft_endpoint* endpoint);
/// Lets the operations in flight finish, and ends the connection.
weft_future* weft_close(const weft_endpoint* endpoint);
/// Completes when the connection has ended: with success after a close by either side, or with why it was lost.
weft_future* weft_closed(const weft_endpoint* endpoint);
/// When the side that connected frees its last handle, the connection closes in the background.
void weft_endpoint_free(weft_endpoint* endpoint);

// Messages. A `source` may be NULL, for any peer.

weft_future* weft_send(const weft_endpoint* endpoint, uint64_t tag, const void* data, size_t size);
/// Takes the first message whose tag equals `tag` in the bits of `mask`.
weft_future* weft_receive(const weft_worker* worker, const weft_endpoint* source, uint64_t tag, uint64_t mask,
                          void* data, size_t size);

// Puts and reads. A `signal` may be NULL.

/// What the peer is told once the data has moved: a note, or an addition to a counter. Zero the other's fields.
typedef struct weft_signal {
  const void* note;
  size_t note_size;
  const weft_remote* counter;
  size_t counter_offset;
  uint64_t amount;
} weft_signal;

/// One entry of a list.
typedef struct weft_piece {
  size_t local_offset;
  size_t remote_offset;
  size_t size;
} weft_piece;

/// Flags for puts and reads.
enum {
  WEFT_VISIBLE = 1,     ///< A put completes only when it has reached the target, as a read always does.
  WEFT_URGENT = 2,      ///< It goes ahead of bulk data, as one of up to 16 KiB does anyway.
  WEFT_BACKGROUND = 4,  ///< It yields to urgent data, however small it is.
};

weft_future* weft_put(const weft_endpoint* endpoint, const void* data, size_t size, const weft_remote* remote,
                      size_t offset, const weft_signal* signal, uint32_t flags);
weft_future* weft_read(const weft_endpoint* endpoint, void* data, size_t size, const weft_remote* remote, size_t offset,
                       const weft_signal* signal, uint32_t flags);
weft_future* weft_put_list(const weft_endpoint* endpoint, const weft_region* local, const weft_remote* remote,
                           const weft_piece* pieces, size_t count, const weft_signal* signal, uint32_t flags);
weft_future* weft_read_list(const weft_endpoint* endpoint, const weft_region* local, const weft_remote* remote,
                            const weft_piece* pieces, size_t count, const weft_signal* signal, uint32_t flags);

/// Sends a note that speaks for no transfer.
weft_future* weft_notify(const weft_endpoint* endpoint, const void* note, size_t size);
weft_future* weft_next_note(const weft_worker* worker, const weft_endpoint* source);
/// Completes when signals or atomics have brought the aligned 8-byte counter at `offset` to `target` or more.
weft_future* weft_wait_counter(const weft_worker* worker, const weft_endpoint* source, const weft_region* region,
                               size_t offset, uint64_t target);

// Atomics on an aligned 8-byte word.
weft_future* weft_fetch_add(const weft_endpoint* endpoint, const weft_remote* remote, size_t offset, uint64_t amount);
weft_future* weft_swap(const weft_endpoint* endpoint, const weft_remote* remote, size_t offset, uint64_t value);
weft_future* weft_compare_swap(const weft_endpoint* endpoint, const weft_remote* remote, size_t offset,
                               uint64_t expected, uint64_t desired);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*,readability-identifier-naming)
