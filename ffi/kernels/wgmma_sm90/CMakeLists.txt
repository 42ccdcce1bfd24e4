nvfp4_add_family(wgmma ARCHITECTURE 90a FOR 90 KERNELS wgmma.cu HOST handlers/wgmma.cc)
