// What the cases need of a GPU. Two binaries share the cases: tests/kernels links these functions to a real GPU, and
// tests/channels to host threads and a simulated driver. Each throws if the driver refuses.
#pragma once

#include "channels/script.hpp"

#include <optional>
#include <string>

namespace weft::test::machine {

bool is_real();
/// Gets GPU 0 ready and makes it the calling thread's, or says why the cases cannot run.
std::optional<std::string> start();
int gpu_count();

std::byte* allocate(std::size_t size, int gpu);
void release(std::byte* memory);
/// Host memory that kernels can use, for the life of the process.
void* allocate_shared(std::size_t size);
/// Between any kinds of memory. Not while a kernel waits.
void copy(void* to, const void* from, std::size_t size);

/// How many blocks of this shape can run at once.
std::uint32_t resident_blocks(Level level, std::uint32_t threads);
/// Returns when the kernel has ended.
void play(const Shape& shape, const Script& script);

}  // namespace weft::test::machine
