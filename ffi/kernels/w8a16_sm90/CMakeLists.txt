nvfp4_add_family(w8a16_wgmma ARCHITECTURE 90a FOR 90 KERNELS w8a16_wgmma.cu HOST handlers/w8a16_wgmma.cc)
