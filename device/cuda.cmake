# The device room. With the CUDA Toolkit it embeds its kernels and finds the driver at run time, so it links nothing of
# CUDA's. Without, it only says so.
#
# Sets WEFT_CUDA, and WEFT_CUDA_PROGRAMS if the apps, tests and benchmarks that have kernels of their own are built.

set(WEFT_CUDA OFF)
set(WEFT_CUDA_PROGRAMS OFF)
if(WEFT_USE_CUDA)
  find_package(CUDAToolkit 12.8 QUIET)
endif()
if(NOT WEFT_USE_CUDA OR NOT CUDAToolkit_FOUND)
  message(STATUS "Weft is built without GPU support, which needs the CUDA Toolkit 12.8 or newer")
  weft_room(device weft_actors "/device/(actor|cuda|ipc)/[^/]*$")
  return()
endif()

set(WEFT_CUDA ON)
# A driver that is older than the toolkit cannot compile its PTX, so Weft's own kernels come as machine code for Ampere
# to Blackwell. The PTX serves Turing and later generations.
set(WEFT_CUDA_ARCHITECTURES "" CACHE STRING "GPUs to compile for, as for CMAKE_CUDA_ARCHITECTURES. Empty for all")
set(kernel_architectures 75-virtual 80-real 86-real 89-real 90-real 100-real 120-real)
set(program_architectures 75-virtual 90-real) # Tests, benchmarks and samples take far longer to compile.
if(WEFT_CUDA_ARCHITECTURES)
  set(kernel_architectures ${WEFT_CUDA_ARCHITECTURES})
  set(program_architectures ${WEFT_CUDA_ARCHITECTURES})
endif()

add_library(weft_cuda_headers INTERFACE)
target_include_directories(weft_cuda_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})

# NVTX is only headers. Without the toolkit, the system's own copy serves if there is one.
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS PREPEND -idirafter OUTPUT_VARIABLE nvtx_headers)
set_property(SOURCE engine/observe/profiler.cpp PROPERTY COMPILE_OPTIONS ${nvtx_headers})

set(nvcc_warnings $<$<BOOL:${WEFT_WERROR}>:-Werror=all-warnings>)
set(targets)
foreach(architecture ${kernel_architectures})
  string(REGEX MATCH "^[0-9]+[af]?" number ${architecture})
  if(NOT number) # native, all or all-major
    list(APPEND targets -arch=${architecture})
  endif()
  if(number AND NOT architecture MATCHES real)
    list(APPEND targets -gencode=arch=compute_${number},code=compute_${number})
  endif()
  if(number AND NOT architecture MATCHES virtual)
    list(APPEND targets -gencode=arch=compute_${number},code=sm_${number})
  endif()
endforeach()

if(CMAKE_CUDA_HOST_COMPILER)
  list(APPEND targets -ccbin=${CMAKE_CUDA_HOST_COMPILER})
endif()

set(kernels ${PROJECT_BINARY_DIR}/weft_kernels.fatbin)
add_custom_command(
  OUTPUT ${kernels}
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -std=c++20 -fatbin ${targets} ${nvcc_warnings} -I${PROJECT_SOURCE_DIR}
          -I${PROJECT_SOURCE_DIR}/device/include -MD -MF ${kernels}.d -o ${kernels}
          ${PROJECT_SOURCE_DIR}/device/kernels/kernels.cu
  DEPENDS device/kernels/kernels.cu
  DEPFILE ${kernels}.d
  COMMAND_EXPAND_LISTS)

weft_room(device weft_actors "/device/without_cuda.cpp$")
target_link_libraries(weft_device PRIVATE weft_cuda_headers ${CMAKE_DL_LIBS})
# Its neighbours bring the kernels' own Element into scope.
set_source_files_properties(device/actor/make_list.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_source_files_properties(device/cuda/image.cpp PROPERTIES OBJECT_DEPENDS ${kernels} SKIP_PRECOMPILE_HEADERS ON
                                                             COMPILE_DEFINITIONS WEFT_KERNELS="${kernels}")

# The CUDA runtime does not go with the sanitizers.
if(NOT WEFT_SANITIZE AND (WEFT_BUILD_APPS OR WEFT_BUILD_TESTS OR WEFT_BUILD_BENCHMARKS))
  set(WEFT_CUDA_PROGRAMS ON)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${program_architectures})
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
  if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION) # CMake before 3.25.2 does not know that nvcc has it.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra;${nvcc_warnings}>")
endif()
