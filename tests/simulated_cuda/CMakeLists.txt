# A stand-in for the CUDA driver, so that the GPU layer is tested where there is no GPU, and under the sanitizers.
# A process gets it by having its folder in LD_LIBRARY_PATH. calls.hpp says what it simulates.

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(weft_simulated_cuda MODULE ${sources})
target_include_directories(weft_simulated_cuda PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/device/include)
target_link_libraries(weft_simulated_cuda PRIVATE weft_cuda_headers Threads::Threads ${CMAKE_DL_LIBS})
# GCC takes a batch's files for headers.
target_compile_options(weft_simulated_cuda PRIVATE -O1 $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set_target_properties(weft_simulated_cuda PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()
# Its streams' threads outlive any dlclose.
target_link_options(weft_simulated_cuda PRIVATE LINKER:-soname,libcuda.so.1 LINKER:-z,nodelete)
set_target_properties(weft_simulated_cuda PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulated_cuda)
add_custom_command(TARGET weft_simulated_cuda POST_BUILD COMMAND ${CMAKE_COMMAND} -E create_symlink libcuda.so.1
                   ${PROJECT_BINARY_DIR}/simulated_cuda/libnvidia-ml.so.1)
