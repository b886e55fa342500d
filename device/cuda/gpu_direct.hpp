// GPUDirect RDMA: what an RDMA card needs in order to reach GPU memory.
#pragma once

#include "engine/gpu/gpus.hpp"

namespace weft::detail::cuda {

/// As in `Gpus`, except that a failure is thrown.
std::string pci_address(std::uint8_t device);
bool allows_rdma(std::uint8_t device);
DmaBuf export_dma_buf(const GpuAllocation& allocation, const std::byte* data, std::size_t size);
bool needs_rdma_flush(std::uint8_t device);
void flush_rdma_writes(std::uint8_t device);

}  // namespace weft::detail::cuda
