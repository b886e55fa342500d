# The mixture-of-experts sample. It sees the public API alone.
if(WEFT_CUDA_PROGRAMS)
  add_executable(weft_moe main.cpp rank.cpp reference.cpp kernels.cu)
  target_link_libraries(weft_moe PRIVATE weft::weft CLI11::CLI11 CUDA::cudart_static)
endif()
