// The file behind a block server. Threads of its own read, write and sync it, so the worker never waits for the disk.
#pragma once

#include <condition_variable>
#include <coroutine>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "block/protocol.hpp"
#include "common/file.hpp"

namespace weft::apps::block {

/// Opens and locks the file. If there is none, it makes one of `size` bytes.
File open_disk_file(const std::string& path, std::uint64_t size);

class Disk {
 public:
  /// `co_await` it on the worker's thread, where the coroutine also goes on. It throws if the disk failed.
  struct Job {
    Disk& disk;
    Operation operation;
    std::span<const Extent> extents;
    std::byte* data;  ///< The extents' bytes, back to back.
    std::coroutine_handle<> waiter = nullptr;
    const char* failed_step = nullptr;
    int error = 0;

    [[nodiscard]] bool await_ready() const { return false; }
    bool await_suspend(std::coroutine_handle<> coroutine);
    void await_resume() const;
  };

  Disk(const Worker& worker, File file, unsigned threads);
  Disk(const Disk&) = delete;
  Disk& operator=(const Disk&) = delete;
  ~Disk() { stop(); }

  [[nodiscard]] std::uint64_t size() const { return size_; }
  /// Finishes the jobs that it has, and fails later ones.
  void stop();
  /// Only after `stop`.
  [[nodiscard]] std::uint64_t syncs() const { return syncs_; }

 private:
  void move_data();
  void sync_in_groups();
  void resume(std::vector<Job*> jobs) const;

  const Worker& worker_;
  File file_;
  std::uint64_t size_;
  std::uint64_t syncs_ = 0;

  std::mutex mutex_;
  std::condition_variable more_queued_;
  std::condition_variable more_unsynced_;
  std::deque<Job*> queued_;
  std::vector<Job*> unsynced_;
  bool stopping_ = false;
  bool movers_ended_ = false;

  std::vector<std::thread> movers_;
  std::thread syncer_;
};

}  // namespace weft::apps::block
