nvfp4_add_family(routing FROM 80 KERNELS router.cu route.cu HOST handlers/routing.cc)
