# The verbs lane itself, through the public API, on the machine's RDMA ports. `./run test-rdma` runs it on Soft-RoCE.

file(GLOB sources CONFIGURE_DEPENDS *.cpp support/*.cpp)
add_executable(weft_rdma_tests ${sources} ../processes/child.cpp)
target_link_libraries(weft_rdma_tests PRIVATE weft_test_support weft_ibverbs ${CMAKE_DL_LIBS})
target_compile_options(weft_rdma_tests PRIVATE -O0)
# Each file would spend longer on the headers than on itself.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set_target_properties(weft_rdma_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()
# support/card.cpp stands between Weft and these. Weft looks them up, and its dlsym then finds this program's own.
set_target_properties(weft_rdma_tests PROPERTIES ENABLE_EXPORTS ON)
target_link_options(weft_rdma_tests PRIVATE LINKER:--wrap=dlsym)
foreach(call open_device query_device create_qp modify_qp create_srq reg_mr_iova2)
  target_link_options(weft_rdma_tests PRIVATE LINKER:--wrap=ibv_${call})
endforeach()
# rails_test.cpp plays a second NUMA node, and a peer that is hard to find.
target_link_options(weft_rdma_tests PRIVATE LINKER:--wrap=syscall,--wrap=ibv_create_ah)

weft_simulated_verbs_test(lane weft_rdma_tests -TwoHosts*:SimulatedGpu* --hostile 3)
add_test(NAME rdma.all COMMAND weft_rdma_tests --gtest_brief=1)
set_tests_properties(rdma.all PROPERTIES LABELS rdma TIMEOUT 600 RUN_SERIAL TRUE SKIP_RETURN_CODE 77)

if(WEFT_CUDA)
  target_sources(weft_rdma_tests PRIVATE gpu/gpu_direct_test.cpp ../gpu/support/cuda.cpp)
  target_link_libraries(weft_rdma_tests PRIVATE weft_cuda_headers)
  add_dependencies(weft_rdma_tests weft_simulated_cuda)
  weft_simulated_verbs_test(gpu_direct weft_rdma_tests SimulatedGpuDirect.*)
  weft_simulated_verbs_test(gpu_rails weft_rdma_tests SimulatedGpuRails.* --cards 8 --gpus 4)
  set_tests_properties(simulated.verbs.gpu_direct simulated.verbs.gpu_rails PROPERTIES
    ENVIRONMENT "SIMULATED_CUDA_RDMA=1;SIMULATED_CUDA_OPEN=1" ENVIRONMENT_MODIFICATION
    "LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:weft_simulated_cuda>;CUDA_VISIBLE_DEVICES=unset:")
endif()
