// A block service in C, in an epoll loop of its own. Build it with: cc blocks.c $(pkg-config --cflags --libs weft-c)
//
//   blocks serve ADDRESS FILE    prints its address, and serves the file's blocks until SIGINT or SIGTERM
//   blocks get ADDRESS NUMBER    writes one block to standard output
//
// A client sends a block's number and the key of its buffer. The server puts the block there, with its size as the
// note.
#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier,readability-identifier-naming)
#include <weft.h>

#include <err.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <unistd.h>

enum { block_size = 256 * 1024, request_tag = 1, slot_count = 16 };
static const uint64_t patience_ns = 10000000000;

struct Request {
  uint64_t number;
  unsigned char key[WEFT_MAX_KEY_SIZE];
};

/// One request at a time: it waits for one, answers it, and starts again.
struct Slot {
  struct Request request;
  bool is_answering;
  unsigned char block[block_size];
};

static weft_context* context;
static weft_worker* worker;
static int file;

static void check(const weft_error* error) {
  if (error != NULL) errx(1, "%s", weft_error_message(error));
}

/// Starts the put for a request that has arrived. NULL if the request is bad.
static weft_future* answer(struct Slot* slot, weft_future* received) {
  const size_t size = weft_future_size(received);
  const uint64_t number = slot->request.number;
  if (size < sizeof number) return NULL;
  weft_remote* room = NULL;
  weft_error* error = weft_import_key(context, slot->request.key, size - sizeof number, &room);
  if (error != NULL) {
    warnx("%s", weft_error_message(error));
    weft_error_free(error);
    return NULL;
  }
  // -1 tells the client that the disk has failed, and 0 that the file ends before this block.
  const int64_t got =
      number < INT64_MAX / block_size ? pread(file, slot->block, block_size, (off_t)(number * block_size)) : 0;
  const weft_signal done = {.note = &got, .note_size = sizeof got};
  weft_endpoint* client = weft_future_endpoint(received);
  weft_future* put = weft_put(client, slot->block, got > 0 ? (size_t)got : 0, room, 0, &done, 0);
  weft_future_timeout(put, patience_ns);  // A client that has stopped must not keep the slot.
  weft_endpoint_free(client);
  weft_remote_free(room);
  return put;
}

static weft_future* await_request(struct Slot* slot) {
  slot->is_answering = false;
  return weft_receive(worker, NULL, request_tag, UINT64_MAX, &slot->request, sizeof slot->request);
}

/// Takes a slot's steps for as long as they finish at once, and asks to be called again for the first that does not.
static void advance(weft_future* step, void* argument) {
  struct Slot* slot = argument;
  while (!weft_future_watch(step, advance, slot)) {
    const weft_error* error = weft_future_error(step);
    if (error != NULL && worker != NULL) warnx("%s", weft_error_message(error));
    weft_future* put = error == NULL && !slot->is_answering ? answer(slot, step) : NULL;
    weft_future_free(step);
    if (worker == NULL) return;
    slot->is_answering = put != NULL;
    step = put != NULL ? put : await_request(slot);
  }
}

static void watch(int loop, int descriptor) {
  struct epoll_event event = {.events = EPOLLIN, .data.fd = descriptor};
  if (epoll_ctl(loop, EPOLL_CTL_ADD, descriptor, &event) != 0) err(1, "epoll");
}

static void serve(const char* address, const char* path) {
  file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) err(1, "%s", path);
  weft_listener* listener = NULL;
  check(weft_listen(worker, address, &listener));
  printf("%s\n", weft_listener_address(listener));
  if (fflush(stdout) != 0) err(1, "standard output");

  static struct Slot slots[slot_count];
  for (struct Slot* slot = slots; slot != slots + slot_count; ++slot) advance(await_request(slot), slot);

  const int loop = epoll_create1(EPOLL_CLOEXEC);
  sigset_t stops;
  sigprocmask(SIG_BLOCK, NULL, &stops);  // NOLINT(concurrency-mt-unsafe): it only reads.
  int work = -1;
  check(weft_worker_descriptor(worker, &work));
  watch(loop, work);
  watch(loop, signalfd(-1, &stops, SFD_CLOEXEC));
  for (struct epoll_event event = {.data.fd = work}; event.data.fd == work;) {
    weft_worker_progress(worker);
    check(weft_worker_arm(worker));
    epoll_wait(loop, &event, 1, -1);
  }
  weft_listener_free(listener);
}

static void get(const char* address, const char* digits) {
  char* end = NULL;
  struct Request request = {.number = strtoull(digits, &end, 10)};
  if (*digits < '0' || *digits > '9' || *end != '\0') errx(2, "\"%s\" is not a block's number", digits);
  weft_region* room = NULL;
  size_t key_size = 0;
  check(weft_allocate(context, block_size, WEFT_WRITE, &room));
  check(weft_region_key(room, request.key, &key_size));

  weft_future* connected = weft_connect(worker, address);
  check(weft_future_error(connected));
  weft_endpoint* server = weft_future_endpoint(connected);
  weft_future* sent = weft_send(server, request_tag, &request, sizeof request.number + key_size);
  check(weft_future_error(sent));
  weft_future* note = weft_next_note(worker, server);
  weft_future_timeout(note, patience_ns);
  check(weft_future_error(note));

  int64_t size = -1;
  if (weft_future_size(note) == sizeof size) memcpy(&size, weft_future_bytes(note), sizeof size);
  if (size < 0 || size > block_size) errx(1, "the server could not read block %s", digits);
  if (size == 0) errx(1, "the file ends before block %s", digits);
  if (fwrite(weft_region_data(room), (size_t)size, 1, stdout) != 1 || fflush(stdout) != 0) err(1, "standard output");
  weft_future_free(note);
  weft_future_free(sent);
  weft_future_free(connected);
  weft_endpoint_free(server);
  weft_region_free(room);
}

int main(int count, char** words) {
  const bool is_server = count == 4 && strcmp(words[1], "serve") == 0;
  if (!is_server && (count != 4 || strcmp(words[1], "get") != 0))
    errx(2, "usage: blocks serve ADDRESS FILE, or blocks get ADDRESS NUMBER");
  sigset_t stops;
  sigemptyset(&stops);
  sigaddset(&stops, SIGINT);
  sigaddset(&stops, SIGTERM);
  if (is_server) sigprocmask(SIG_SETMASK, &stops, NULL);  // NOLINT(concurrency-mt-unsafe): there is one thread.

  check(weft_context_new(NULL, &context));
  check(weft_worker_new(context, WEFT_INLINE | WEFT_KEEP_WAITING, &worker));
  is_server ? serve(words[2], words[3]) : get(words[2], words[3]);
  weft_worker* last = worker;
  worker = NULL;  // The slots' callbacks run once more, and start nothing.
  weft_worker_free(last);
  weft_context_free(context);
}
