nvfp4_add_family(delta_net FROM 80 KERNELS step.cu summarize.cu scan.cu HOST handlers/delta_net.cc)
