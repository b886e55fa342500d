# The transports room. Without libibverbs, it keeps only those parts of verbs/ that describe and pair ports.
#
# Sets WEFT_VERBS, and if that is on makes the target weft_ibverbs, for tests. The room loads the library at run time.

set(WEFT_VERBS OFF)
set(is_recent)
if(WEFT_USE_VERBS)
  find_path(IBVERBS_INCLUDE_DIR infiniband/verbs.h)
  find_library(IBVERBS_LIBRARY ibverbs)
  if(IBVERBS_INCLUDE_DIR AND IBVERBS_LIBRARY)
    # The newest function that is used, from rdma-core 35.
    file(STRINGS ${IBVERBS_INCLUDE_DIR}/infiniband/verbs.h is_recent REGEX ibv_is_fork_initialized)
  endif()
endif()

if(is_recent)
  set(WEFT_VERBS ON)
  add_library(weft_ibverbs INTERFACE)
  target_include_directories(weft_ibverbs SYSTEM INTERFACE ${IBVERBS_INCLUDE_DIR})
  target_link_libraries(weft_ibverbs INTERFACE ${IBVERBS_LIBRARY})
  weft_room(transports weft_engine "/transports/verbs/without_verbs.cpp$")
  target_include_directories(weft_transports SYSTEM PRIVATE ${IBVERBS_INCLUDE_DIR})
  target_link_libraries(weft_transports PRIVATE ${CMAKE_DL_LIBS})
else()
  message(STATUS "Weft is built without RDMA support, which needs libibverbs of rdma-core 35 or newer")
  weft_room(transports weft_engine "/transports/verbs/[^/]*$")
  set(portable rails port_facts survey without_verbs)
  list(TRANSFORM portable REPLACE .+ transports/verbs/\\0.cpp)
  target_sources(weft_transports PRIVATE ${portable})
endif()
