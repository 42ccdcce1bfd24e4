nvfp4_add_family(transposed ARCHITECTURE 90a FOR 90 KERNELS transposed.cu HOST handlers/transposed.cc)
