nvfp4_add_family(delta_net FROM 75 KERNELS step.cu scan.cu HOST handlers/delta_net.cc)
