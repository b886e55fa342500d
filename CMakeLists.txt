cmake_minimum_required(VERSION 3.25)
project(weft VERSION 0.1.0 LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

option(WEFT_BUILD_APPS "Build the weft command and the examples" ${PROJECT_IS_TOP_LEVEL})
option(WEFT_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(WEFT_BUILD_BENCHMARKS "Build the microbenchmarks" ${PROJECT_IS_TOP_LEVEL})
option(WEFT_USE_CUDA "Support GPUs, if the CUDA Toolkit is found" ON)
option(WEFT_WERROR "Treat warnings as errors" OFF)
set(WEFT_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-fno-semantic-interposition>"
                    $<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${WEFT_WERROR}>>:-Werror>)
if(WEFT_SANITIZE)
  add_compile_options(-fsanitize=${WEFT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${WEFT_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(Boost 1.81 CONFIG REQUIRED)

# One library for each room, made of every source file in its folder but those that a third argument matches.
# Internal headers are found from the project's root,
# which only the rooms, their tests and the benchmarks can see.
add_library(weft_internals INTERFACE)
target_include_directories(weft_internals INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(weft_internals INTERFACE Boost::headers)

function(weft_room room below)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${room}/*.cpp)
  if(ARGN)
    list(FILTER sources EXCLUDE REGEX ${ARGN})
  endif()
  add_library(weft_${room} STATIC ${sources})
  target_compile_features(weft_${room} PUBLIC cxx_std_20)
  target_link_libraries(weft_${room} PUBLIC ${below} PRIVATE weft_internals)
  target_precompile_headers(weft_${room} PRIVATE <algorithm> <atomic> <chrono> <coroutine> <functional> <map> <memory> <mutex>
                            <optional> <span> <string> <system_error> <thread> <variant> <vector>
                            <boost/intrusive/list.hpp> <boost/intrusive/set.hpp> <boost/lockfree/spsc_queue.hpp>)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${room}/include)
    target_include_directories(weft_${room} PUBLIC ${room}/include)
  endif()
endfunction()

weft_room(engine Threads::Threads)
weft_room(transports weft_engine)
weft_room(actors weft_transports)
set_property(SOURCE actors/context.cpp PROPERTY COMPILE_DEFINITIONS WEFT_VERSION="${PROJECT_VERSION}")
# GCC warns that ThreadSanitizer ignores the fences inside Asio. One thread at a time runs that code.
if(WEFT_SANITIZE MATCHES thread AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set_property(SOURCE engine/event_loop.cpp PROPERTY COMPILE_OPTIONS -Wno-tsan)
endif()
include(device/cuda.cmake)
add_library(weft::weft ALIAS weft_device)

if(WEFT_BUILD_APPS)
  add_subdirectory(apps)
endif()
if(WEFT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  if(WEFT_CUDA)
    foreach(suite simulated_cuda gpu kernels channels)
      add_subdirectory(tests/${suite})
    endforeach()
  endif()
endif()
if(WEFT_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
