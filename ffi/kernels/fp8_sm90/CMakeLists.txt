nvfp4_add_family(fp8 ARCHITECTURE 90a FOR 90 KERNELS fp8.cu quantize.cu HOST handlers/fp8.cc)
