// A user's kernel, which nvcc compiles from the installed headers.
#include <weft/device.hpp>

__global__ void relay(weft::device::Counters counters, weft::device::List list, weft::device::Status* status) {
  *status = weft::device::wait(weft::device::Block{}, counters, 0, 1);
  if (*status == weft::device::Status::ok) *status = weft::device::put_multi(weft::device::Block{}, list);
}
