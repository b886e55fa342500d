// What making a list and making counters share: both end with a copy to the GPU, which cannot be called back.
#pragma once

#include <weft/device/arrival.hpp>

#include "actors/transfer/arguments.hpp"
#include "device/actor/device_actor.hpp"
#include "device/cuda/atomics.hpp"

namespace weft::detail::cuda {

/// A handle's GPU memory begins with its slots for arrivals. Its cached status follows, and then a list's elements.
inline constexpr std::size_t cached_status_offset = device::detail::Arrival::slots * sizeof(std::uint64_t);
constexpr std::size_t elements_offset(std::size_t peer_statuses) noexcept {
  return round_up(cached_status_offset + peer_statuses * sizeof(device::detail::CachedPeerStatus), 128);
}

template <class T>
class HandleSetup : public Operation<T>, WorkerCore::StopListener {
 protected:
  HandleSetup(WorkerCore& worker, Device& device, const char* name) noexcept
      : Operation<T>(*worker.executor), worker_(worker), device_(device), name_(name) {}

  /// Ends by calling `upload` or `give_up`. It may throw, or ask to be called again.
  virtual void build() = 0;
  /// The memory is on the GPU.
  virtual T conclude() = 0;
  /// Lets go of all that it holds, on the worker.
  virtual void clear() noexcept = 0;

  void try_again() { worker_.loop().set(timer_, std::chrono::microseconds{100}); }

  /// Zeroed, and valid until the upload has ended.
  std::byte* make_image(std::size_t size) {
    image_ = Gpus::get()->pin(device_.ordinal(), size);
    std::memset(image_.data(), 0, size);
    return image_.data();
  }
  void upload(std::span<const GpuCopy> copies) { worker_.gpu().copy(job_, device_.ordinal(), GpuMove::to_gpu, copies); }

  WorkerCore& worker_;
  Device& device_;

 private:
  void start() override {
    if (worker_.is_stopping()) return on_worker_stop();
    worker_.stop_listeners.push_back(*this);
    try_build();
  }
  void try_build() {
    if (const Result<void> built = attempt([&] { build(); }); !built) give_up(built.failure());
  }
  void on_uploaded() {
    if (cause_ || job_.failure) return give_up(job_.failure);
    T made = conclude();
    leave();
    this->finish(std::move(made));
  }

  void stop(Errc reason) override { give_up(this->stopped(reason)); }
  void on_worker_stop() override { give_up(WorkerCore::destroyed()); }
  void give_up(const Error& cause) {
    if (!cause_) cause_ = cause;
    if (job_.is_running()) return;
    leave();
    this->finish_with(this->error(cause_));
  }
  void leave() noexcept {
    unlink();
    timer_.cancel();
    image_ = {};
    clear();
  }
  [[nodiscard]] std::string describe() const override { return name_; }

  const char* name_;
  PinnedBlock image_;
  Error cause_;
  GpuJob job_{Callback::to<&HandleSetup::on_uploaded>(this)};
  Timer timer_{Callback::to<&HandleSetup::try_build>(this)};
};

/// On the caller's thread, because the first time it waits for running kernels. Throws.
inline Device& prepare_for_kernels(std::uint8_t ordinal) {
  Atomics::get(ordinal);
  return Device::get(ordinal);
}

/// Has the worker's device actor drop a handle's state, if there still is an actor. Any thread may call.
template <class State>
void drop_on_worker(WorkerCore& worker, std::shared_ptr<State> state) {
  run_after_earlier_posts(*worker.executor, [&worker, state = std::move(state)] {
    if (worker.device_actor != nullptr) DeviceActor::of(worker).drop(*state);
  });
}

/// Checks the worker, and turns what `make` throws into the future's error.
template <class T, class Make>
Future<T> start_setup(const char* name, const Worker& worker, Make make) {
  Result<Future<T>> future = attempt([&] {
    if (!Internals::core(worker)) Error{Errc::invalid_argument, "the worker was moved from"}.raise();
    return make(*Internals::core(worker));
  });
  if (future) return std::move(*future);
  return Future<T>{make_error(code_of(future.failure()), name, ": ", future.message())};
}

template <class... Subject>
[[noreturn]] void refuse(const Error& cause, const Subject&... subject) {
  make_error(code_of(cause), subject..., " ", cause.message()).raise();
}

/// A slice that kernels are to use. Throws, naming the subject.
template <class... Subject>
LocalBytes resolve_for_kernels(const Slice& slice, bool is_written, const Subject&... subject) {
  LocalBytes bytes;
  if (!resolve(slice, is_written, bytes)) refuse(why_unusable(slice), subject...);
  if (bytes.region == nullptr || bytes.region->gpu() == nullptr)
    refuse({Errc::invalid_argument, "is host memory, and kernels need GPU memory."}, subject...);
  if (bytes.region->is_freed()) refuse(freed_gpu_memory(), subject...);
  return bytes;
}

}  // namespace weft::detail::cuda
