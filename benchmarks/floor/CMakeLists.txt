nvfp4_add_family(read_floor FROM 75 KERNELS read_floor.cu HOST "${CMAKE_CURRENT_LIST_DIR}/handler.cc")
