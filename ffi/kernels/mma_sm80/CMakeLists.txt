nvfp4_add_family(mma FROM 80 KERNELS mma.cu row.cu combine.cu HOST handlers/mma.cc)
