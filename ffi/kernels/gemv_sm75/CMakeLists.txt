nvfp4_add_family(gemv FROM 75 KERNELS gemv.cu HOST handlers/gemv.cc)
