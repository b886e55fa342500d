// Streams and events, and the rules by which a call ruins a capture. A capture records nothing, and makes no graph.
#include "streams.hpp"

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "address_space.hpp"

namespace weft::simulated {
namespace {

std::atomic<int> highest_priority{0};  // The lower the number, the higher.

enum class Kind { legacy, blocking, non_blocking };

class Stream : public std::enable_shared_from_this<Stream> {
 public:
  Stream(CUctx_st& owner, Kind of_kind) : context(owner), kind(of_kind) {}

  void post(std::function<void(const CUctx_st&)> work) {
    const std::lock_guard lock{mutex_};
    queue_.push_back(std::move(work));
    if (posted_++ == 0) std::thread{[self = shared_from_this()] { self->run(); }}.detach();
    has_work_.notify_one();
  }
  void close() {
    const std::lock_guard lock{mutex_};
    is_closed_ = true;
    has_work_.notify_one();
  }
  std::uint64_t posted() {
    const std::lock_guard lock{mutex_};
    return posted_;
  }
  bool has_done(std::uint64_t count) {
    const std::lock_guard lock{mutex_};
    return done_ >= count;
  }
  void await(std::uint64_t count) {
    std::unique_lock lock{mutex_};
    has_moved_.wait(lock, [&] { return done_ >= count; });
  }

  CUctx_st& context;
  const Kind kind;
  std::atomic<CUstreamCaptureStatus> capture{CU_STREAM_CAPTURE_STATUS_NONE};

 private:
  void run() {
    for (std::unique_lock lock{mutex_};; ++done_, has_moved_.notify_all()) {
      has_work_.wait(lock, [&] { return is_closed_ || !queue_.empty(); });
      if (queue_.empty()) return;
      const auto work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      if (kind == Kind::non_blocking) std::this_thread::sleep_for(lag());
      try {
        if (context.poison == CUDA_SUCCESS) work(context);
      } catch (const Failure& failure) {
        context.poison = failure.result;
      }
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable has_work_, has_moved_;
  std::deque<std::function<void(const CUctx_st&)>> queue_;
  std::uint64_t posted_ = 0, done_ = 0;
  bool is_closed_ = false;
};

/// The end of a stream's work at some moment.
struct StreamPosition {
  explicit StreamPosition(std::shared_ptr<Stream> of) : stream(std::move(of)), count(stream->posted()) {}
  void await() const { stream->await(count); }
  [[nodiscard]] bool is_reached() const { return stream->has_done(count); }

  std::shared_ptr<Stream> stream;
  std::uint64_t count;
};
using Marks = std::vector<StreamPosition>;

/// By handle, and a legacy stream by its context.
struct Streams {
  std::mutex mutex;
  std::map<const void*, std::shared_ptr<Stream>> all;
  std::map<const CUctx_st*, Marks> value_waits;
};

std::shared_ptr<Stream> stream_of(CUstream handle) {
  auto& all = the<Streams>().all;
  const std::lock_guard lock{the<Streams>().mutex};
  if (handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
    auto& legacy = all[&current()];
    if (!legacy) legacy = std::make_shared<Stream>(current(), Kind::legacy);
    return legacy;
  }
  require(all.contains(handle), CUDA_ERROR_INVALID_HANDLE);
  return all[handle];
}

Marks marks_of(const CUctx_st& context, const std::function<bool(const Stream&)>& is_wanted) {
  const std::lock_guard lock{the<Streams>().mutex};
  Marks marks;
  for (const auto& [handle, stream] : the<Streams>().all) {
    if (&stream->context == &context && is_wanted(*stream)) marks.emplace_back(stream);
  }
  return marks;
}

/// The captures that a call on `stream` would ruin: its own, and for a legacy stream those of the blocking ones.
Marks captures_behind(const Stream& stream) {
  return marks_of(stream.context, [&](const Stream& other) {
    return other.capture != CU_STREAM_CAPTURE_STATUS_NONE &&
           (&other == &stream || (stream.kind == Kind::legacy && other.kind == Kind::blocking));
  });
}

void ruin(const Marks& captures) {
  for (const StreamPosition& mark : captures) mark.stream->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
  require(captures.empty(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

/// For a call that looks at the progress of work. Every capture is taken to be in global mode.
void ruin_captures_unless_relaxed(const CUctx_st& context) {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  cuThreadExchangeStreamCaptureMode(&mode);
  const bool is_relaxed = mode == CU_STREAM_CAPTURE_MODE_RELAXED;
  cuThreadExchangeStreamCaptureMode(&mode);
  if (!is_relaxed)
    ruin(marks_of(context, [](const Stream& any) { return any.capture != CU_STREAM_CAPTURE_STATUS_NONE; }));
}

/// A stream whose progress the caller is about to look at.
std::shared_ptr<Stream> watched(CUstream handle) {
  auto stream = stream_of(handle);
  ruin(captures_behind(*stream));
  ruin_captures_unless_relaxed(stream->context);
  return stream;
}

/// What new work in `stream` would follow: the legacy stream and the blocking ones wait for each other.
Marks marks_ahead(const std::shared_ptr<Stream>& stream) {
  if (stream->kind == Kind::non_blocking) return {StreamPosition{stream}};
  const Kind rival = stream->kind == Kind::legacy ? Kind::blocking : Kind::legacy;
  return marks_of(stream->context, [&](const Stream& other) { return &other == stream.get() || other.kind == rival; });
}

void await(const Marks& marks) {
  for (const StreamPosition& mark : marks) mark.await();
}

void require_reached(const Marks& marks) {
  for (const StreamPosition& mark : marks) {
    const bool is_reached = mark.is_reached();
    mark.stream->context.require_healthy();
    require(is_reached, CUDA_ERROR_NOT_READY);
  }
}

void finish(const Marks& marks) {
  await(marks);
  require_reached(marks);
}

}  // namespace

void enqueue(CUstream handle, std::function<void(const CUctx_st&)> work) {
  show_rdma_writes();
  const auto stream = stream_of(handle);
  require(&stream->context == &current(), CUDA_ERROR_INVALID_HANDLE);
  ruin(captures_behind(*stream));
  const std::lock_guard lock{current().launch_lock};
  if (stream->kind != Kind::non_blocking) stream->post([ahead = marks_ahead(stream)](auto&) { await(ahead); });
  stream->post(std::move(work));
}

void follow_all(CUstream stream) {
  enqueue(stream, [ahead = marks_of(current(), [](const Stream&) { return true; })](auto&) { await(ahead); });
}

void follow_value_waits(CUstream stream, bool of_whole_gpu) {
  Marks ahead;
  {
    const std::lock_guard lock{the<Streams>().mutex};
    for (auto& [context, waits] : the<Streams>().value_waits) {
      std::erase_if(waits, [](const StreamPosition& wait) { return wait.is_reached(); });
      if (of_whole_gpu ? context->device == current().device : context == &current())
        ahead.insert(ahead.end(), waits.begin(), waits.end());
    }
  }
  if (!ahead.empty()) enqueue(stream, [ahead](auto&) { await(ahead); });
}

void pass_launch_lock() { const std::lock_guard lock{current().launch_lock}; }

void finish_all_and_block_launches(const CUctx_st& context) {
  const std::lock_guard lock{current().launch_lock};
  finish_all(context);
}

void finish(CUstream stream) { finish(marks_ahead(watched(stream))); }
void finish_all(const CUctx_st& context) {
  finish(marks_of(context, [](const Stream&) { return true; }));
}

}  // namespace weft::simulated

using namespace weft::simulated;

struct CUevent_st {
  CUcontext context;
  Marks marks;
};

CUresult cuStreamCreateWithPriority(CUstream* handle, unsigned flags, int priority) {
  return call_in_context([&](CUctx_st& context) {
    if (priority < highest_priority) highest_priority = priority;
    auto stream = std::make_shared<Stream>(context, flags == CU_STREAM_DEFAULT ? Kind::blocking : Kind::non_blocking);
    *handle = reinterpret_cast<CUstream>(stream.get());
    const std::lock_guard lock{the<Streams>().mutex};
    the<Streams>().all[*handle] = std::move(stream);
  });
}
CUresult cuStreamCreate(CUstream* stream, unsigned flags) { return cuStreamCreateWithPriority(stream, flags, 0); }
CUresult cuStreamDestroy(CUstream handle) {
  return call([&] {
    const auto stream = stream_of(handle);
    require(stream->kind != Kind::legacy, CUDA_ERROR_INVALID_HANDLE);
    stream->close();
    const std::lock_guard lock{the<Streams>().mutex};
    the<Streams>().all.erase(handle);
  });
}
CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  return call([&] { *context = &stream_of(stream)->context; });
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return call([&] {
    const auto asked = stream_of(stream);
    require(asked->kind != Kind::legacy || captures_behind(*asked).empty(), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    *status = asked->capture;
  });
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  return call([&] { stream_of(stream)->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE; });
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return call([&] {
    *graph = nullptr;
    require(stream_of(stream)->capture.exchange(CU_STREAM_CAPTURE_STATUS_NONE) == CU_STREAM_CAPTURE_STATUS_ACTIVE,
            CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  });
}
CUresult cuStreamQuery(CUstream stream) {
  return call([&] { require_reached(marks_ahead(watched(stream))); });
}
CUresult cuStreamSynchronize(CUstream stream) {
  return call([&] { finish(stream); });
}
CUresult cuCtxSynchronize() { return call_in_context(finish_all); }
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  const auto run = [=](auto& /*context*/) {
    is_in_host_function = true;
    function(argument);
    is_in_host_function = false;
  };
  return call([&] { enqueue(stream, run); });
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  return call_in_context([&](CUctx_st& context) {
    require(flags == CU_STREAM_WAIT_VALUE_GEQ);
    const std::uint32_t* word = reach(context, reinterpret_cast<const std::uint32_t*>(address));
    enqueue(stream, [=](auto&) {
      // Acquire: the stream's later work sees what was written before the word.
      while (static_cast<std::int32_t>(__atomic_load_n(word, __ATOMIC_ACQUIRE) - value) < 0)
        std::this_thread::sleep_for(std::chrono::microseconds{50});
    });
    const StreamPosition wait{stream_of(stream)};
    const std::lock_guard lock{the<Streams>().mutex};
    the<Streams>().value_waits[&context].push_back(wait);
  });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return call_in_context([&](CUctx_st& context) {
    pass_launch_lock();
    *event = new CUevent_st{&context, {}};
  });
}
CUresult cuEventDestroy(CUevent event) {
  return call([&] {
    const std::lock_guard lock{event->context->launch_lock};
    delete event;
  });
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  return call_in_context([&](CUctx_st& context) {
    require(event->context == &context, CUDA_ERROR_INVALID_HANDLE);
    enqueue(stream, [](auto&) {});  // Even in an idle stream, an event takes a moment.
    event->marks = {StreamPosition{stream_of(stream)}};
  });
}
CUresult cuEventQuery(CUevent event) {
  return call([&] {
    ruin_captures_unless_relaxed(*event->context);
    require_reached(event->marks);
  });
}

/// For tests: of all streams so far.
extern "C" int simulated_cuda_highest_stream_priority() { return highest_priority; }
