nvfp4_add_family(codec FROM 75 KERNELS quantize.cu dequantize.cu
                 HOST handlers/quantize.cc handlers/dequantize.cc bindings/codec.cc)
