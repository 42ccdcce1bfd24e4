nvfp4_add_family(w8a16 FROM 80 KERNELS w8a16.cu HOST handlers/w8a16.cc)
