// What stands behind a DeviceList: flushing it, and dropping it.
#pragma once

#include "device/actor/handle_setup.hpp"
#include "device/api/backend.hpp"

namespace weft::detail::cuda {

class ListFlush final : public Operation<void>, DeviceActor::Barrier {
 public:
  ListFlush(WorkerCore& worker, std::shared_ptr<ListState> list)
      : Operation(*worker.executor), worker_(worker), list_(std::move(list)) {}

 private:
  void start() override {
    if (worker_.is_stopping()) return on_passed(WorkerCore::destroyed());
    DeviceActor::of(worker_).await(*this, *list_);
  }
  void stop(Errc reason) override {
    unlink();
    on_passed(stopped(reason));
  }
  void on_passed(const Error& cause) override {
    Error named = cause ? error(cause) : Error{};
    list_.reset();
    if (named) return finish_with(std::move(named));
    finish();
  }
  [[nodiscard]] std::string describe() const override { return "flush of a device list"; }

  WorkerCore& worker_;
  std::shared_ptr<ListState> list_;
};

/// For a list that the worker's device actor has.
class OpenList final : public ListCore {
 public:
  OpenList(WorkerCore& worker, std::shared_ptr<ListState> state)
      : worker_(worker.shared_from_this()), state_(std::move(state)) {}
  ~OpenList() override { drop_on_worker(*worker_, std::move(state_)); }

  Future<void> flush() override { return launch<ListFlush>(*worker_->executor, *worker_, state_); }

 private:
  std::shared_ptr<WorkerCore> worker_;
  std::shared_ptr<ListState> state_;
};

}  // namespace weft::detail::cuda
