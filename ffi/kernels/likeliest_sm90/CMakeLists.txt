nvfp4_add_family(likeliest FROM 90 KERNELS likeliest.cu HOST handlers/likeliest.cc)
