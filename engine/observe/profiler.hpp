// Ranges in NVTX's domain `weft`, for a profiler such as Nsight Systems. Any thread may call.
#pragma once

#include <cstdint>
#include <string>

namespace weft::detail {

/// Whether the process runs under a profiler. False if Weft was built without NVTX's headers.
bool is_profiled() noexcept;

/// A range that lasts as long as this object. Make one only if `is_profiled`.
class ProfilerRange {
 public:
  ProfilerRange(const std::string& name, std::uint64_t bytes) noexcept;
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange();

 private:
  std::uint64_t id_ = 0;
};

}  // namespace weft::detail
