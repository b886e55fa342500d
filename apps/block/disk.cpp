// A write is done only after a sync that began after it. All writes that gather during one sync share the next.
#include "block/disk.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <filesystem>
#include <iostream>
#include <stdexcept>

namespace weft::apps::block {
namespace {

File make_disk_file(const std::string& path, std::uint64_t size) {
  if (size == 0) throw std::invalid_argument{"there is no " + in_quotes(path) + ": give --size to make it"};
  File file{checked(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600), "make", path)};
  try {
    errno = posix_fallocate(*file, 0, static_cast<off_t>(size));  // So that no write finds the disk full.
    if (errno != 0) throw_errno("reserve the space of", path);
    checked(fsync(*file), "sync", path);
    const std::string above = std::filesystem::absolute(path).parent_path();
    const File folder{checked(open(above.c_str(), O_RDONLY | O_CLOEXEC), "open", above)};
    checked(fsync(*folder), "sync", above);
  } catch (...) {
    unlink(path.c_str());
    throw;
  }
  return file;
}

}  // namespace

File open_disk_file(const std::string& path, std::uint64_t size) {
  File file{open(path.c_str(), O_RDWR | O_CLOEXEC)};
  if (!file && errno != ENOENT) throw_errno("open", path);
  if (!file) file = make_disk_file(path, size);
  if (flock(*file, LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK) throw std::runtime_error{"another server has " + in_quotes(path)};
    throw_errno("lock", path);
  }
  const off_t found = checked(lseek(*file, 0, SEEK_END), "find the size of", path);
  if (found == 0 || (size != 0 && std::cmp_not_equal(found, size))) {
    throw std::invalid_argument{in_quotes(path) + " has " + std::to_string(found) +
                                " bytes, and a file that exists is never resized"};
  }
  return file;
}

bool Disk::Job::await_suspend(std::coroutine_handle<> coroutine) {
  const std::scoped_lock lock{disk.mutex_};
  if (disk.stopping_) {
    failed_step = "the server is stopping";
    error = ECANCELED;
    return false;
  }
  waiter = coroutine;
  disk.queued_.push_back(this);
  disk.more_queued_.notify_one();
  return true;
}

void Disk::Job::await_resume() const {
  if (error != 0) throw std::system_error{error, std::generic_category(), failed_step};
}

Disk::Disk(const Worker& worker, File file, unsigned threads)
    : worker_(worker), file_(std::move(file)), size_(static_cast<std::uint64_t>(lseek(*file_, 0, SEEK_END))) {
  try {
    syncer_ = std::thread{[this] { sync_in_groups(); }};
    while (movers_.size() < threads) movers_.emplace_back([this] { move_data(); });
  } catch (const std::system_error& error) {
    stop();
    throw std::system_error{error.code(), "cannot start a thread"};
  }
}

void Disk::stop() {
  if (!syncer_.joinable()) return;
  const auto announce = [this](bool& flag, std::condition_variable& change) {
    const std::scoped_lock lock{mutex_};
    flag = true;
    change.notify_all();
  };
  announce(stopping_, more_queued_);
  for (std::thread& mover : movers_) mover.join();
  announce(movers_ended_, more_unsynced_);
  syncer_.join();
}

void Disk::move_data() {
  for (;;) {
    std::unique_lock lock{mutex_};
    more_queued_.wait(lock, [this] { return !queued_.empty() || stopping_; });
    if (queued_.empty()) break;
    Job& job = *queued_.front();
    queued_.pop_front();
    lock.unlock();

    const bool is_write = job.operation == Operation::write;
    std::byte* data = job.data;
    for (const Extent& extent : job.extents) {
      const std::span bytes{std::exchange(data, data + extent.size), extent.size};
      const ssize_t moved =
          is_write ? write_at(*file_, bytes, extent.disk_offset) : read_at(*file_, bytes, extent.disk_offset);
      if (std::cmp_equal(moved, bytes.size())) continue;
      job.error = moved < 0 ? errno : ENODATA;
      job.failed_step = is_write ? "cannot write the file" : "cannot read the file";
      break;
    }
    if (is_write && job.error == 0) {
      lock.lock();
      unsynced_.push_back(&job);
      more_unsynced_.notify_one();
    } else {
      resume({&job});
    }
  }
  worker_.run([] {}).get();  // What this thread has asked of the worker is done before `stop` returns.
}

void Disk::sync_in_groups() {
  // Linux reports lost pages once, and then counts them as clean. So after one failure no later sync proves anything.
  int error = 0;
  for (;;) {
    std::unique_lock lock{mutex_};
    more_unsynced_.wait(lock, [this] { return !unsynced_.empty() || movers_ended_; });
    if (unsynced_.empty()) break;
    std::vector<Job*> group = std::exchange(unsynced_, {});
    lock.unlock();

    if (error == 0) {
      ++syncs_;
      error = TEMP_FAILURE_RETRY(fdatasync(*file_)) == 0 ? 0 : errno;
      if (error != 0) std::cerr << "weft: a sync failed, so every write fails from now on\n";
    }
    for (Job* job : group) {
      job->error = error;
      job->failed_step = "cannot sync the file";
    }
    resume(std::move(group));
  }
  worker_.run([] {}).get();
}

void Disk::resume(std::vector<Job*> jobs) const {
  worker_.run([done = std::move(jobs)] {
    for (const Job* job : done) job->waiter.resume();
  });
}

}  // namespace weft::apps::block
