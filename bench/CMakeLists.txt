find_package(benchmark REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(weft_bench ${sources})
target_link_libraries(weft_bench PRIVATE weft::weft weft_internals benchmark::benchmark_main)

if(WEFT_CUDA_PROGRAMS)
  file(GLOB gpu_sources CONFIGURE_DEPENDS gpu/*.cpp)
  add_executable(weft_gpu_bench ${gpu_sources} gpu/kernels.cu)
  target_link_libraries(weft_gpu_bench PRIVATE weft::weft benchmark::benchmark CUDA::cudart_static)
endif()

if(WEFT_VERBS AND NOT WEFT_SANITIZE)
  file(GLOB rdma_sources CONFIGURE_DEPENDS rdma/*.cpp)
  add_executable(weft_rdma_bench ${rdma_sources})
  target_link_libraries(weft_rdma_bench PRIVATE weft::weft)
  # Each file would spend longer on the headers than on itself.
  if(NOT DEFINED CMAKE_UNITY_BUILD)
    set_target_properties(weft_rdma_bench PROPERTIES UNITY_BUILD ON)
  endif()
endif()
