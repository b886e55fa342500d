# libweft-c.so, the C API. It wraps libweft.so, and keeps its own name and its symbols' version from release to release.
add_library(weft_c_objects OBJECT futures.cpp objects.cpp operations.cpp)
set_target_properties(weft_c_objects PROPERTIES UNITY_BUILD ON CXX_VISIBILITY_PRESET default)
target_include_directories(weft_c_objects PUBLIC include PRIVATE ${public_folders})

add_library(weft_c SHARED $<TARGET_OBJECTS:weft_c_objects>)
add_library(weft::c ALIAS weft_c)
set(symbols ${CMAKE_CURRENT_SOURCE_DIR}/symbols.map)
set_target_properties(weft_c PROPERTIES OUTPUT_NAME weft-c EXPORT_NAME c SOVERSION 1 LINK_DEPENDS ${symbols}
                                        INSTALL_RPATH $ORIGIN LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
target_include_directories(weft_c INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(weft_c PRIVATE weft_shared)
target_link_options(weft_c PRIVATE LINKER:--version-script=${symbols} LINKER:-z,nodelete)
if(NOT WEFT_INSTALL)
  set_target_properties(weft_c weft_c_objects PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
