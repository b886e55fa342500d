# The Python package's extension module. pip builds this through scikit-build-core, with Weft linked in statically.
cmake_minimum_required(VERSION 3.25)
include(../../cmake/requirements.cmake)
weft_require_some_compiler()
project(weft_python LANGUAGES CXX)
weft_require_compiler()

set(WEFT_PREFIX "" CACHE PATH "Link the Weft that is installed here, in place of compiling this checkout's")
option(WEFT_WERROR "Treat warnings as errors" OFF)

find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT Python_FOUND)
  weft_lacks("the headers of this Python" python3-dev python3-devel python)
endif()
find_package(nanobind CONFIG REQUIRED)
include(openssl.cmake)
if(WEFT_PREFIX)
  find_package(weft CONFIG REQUIRED PATHS ${WEFT_PREFIX} NO_DEFAULT_PATH)
else()
  add_subdirectory(../.. weft EXCLUDE_FROM_ALL)
endif()

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
# STABLE_ABI holds from Python 3.12 on. NOMINSIZE: for speed, not for size.
# NB_DOMAIN: other modules that use nanobind may have another libstdc++, so none shares its tables with this one.
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_DOMAIN weft NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_native PRIVATE weft::static ${CMAKE_DL_LIBS})
# -fno-plt: in the stable ABI even a count of references is a call.
target_compile_options(_native PRIVATE -fno-plt -Wall -Wextra -Wshadow $<$<BOOL:${WEFT_WERROR}>:-Werror>
                       $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
target_link_options(_native PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/exports.map)
# Each file would spend longer on the headers than on itself.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 CXX_SCAN_FOR_MODULES OFF)
install(TARGETS _native LIBRARY DESTINATION weft)
