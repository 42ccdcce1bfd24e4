nvfp4_add_family(attention FROM 80 KERNELS attention.cu HOST handlers/attention.cc)
