# Adds the SM120 path to the module. CUTLASS's headers come from its Python package.

# GCC 12 and nvcc disagree on the type of `Int<SFVectorSize>` in one header of CUTLASS 4.2.0, so the host would
# launch a kernel that the device code does not hold (NVIDIA/cutlass#2478). This writes a copy with the
# argument cast to int into the folder `result`, which must come first on the include path.
function(nvfp4_fix_cutlass_header include result)
  set(header cutlass/gemm/collective/builders/sm120_blockscaled_mma_builder.inl)
  set(folder "${CMAKE_CURRENT_BINARY_DIR}/cutlass_fix")
  file(READ "${include}/${header}" original)
  string(REPLACE "Int<SFVectorSize>" "Int<int(SFVectorSize)>" fixed "${original}")
  if(fixed STREQUAL original)
    message(FATAL_ERROR "${include} does not hold the CUTLASS that build.requires in pyproject.toml pins.")
  endif()
  file(CONFIGURE OUTPUT "${folder}/${header}" CONTENT "@fixed@" @ONLY)  # Rewrites it only if it changed.
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

function(jax_nvfp4_add_sm120 module)
  python_package_dir(cutlass_library cutlass_package)
  set(include "${cutlass_package}/source/include")
  nvfp4_fix_cutlass_header("${include}" fixed_include)

  # 120f serves SM120 and SM121. Plain sm_120 also compiles, to a kernel that writes nothing.
  set(gencode -gencode=arch=compute_120f,code=sm_120f)
  set(emulation "")
  if(JAX_NVFP4_EMULATE_SM120)
    if(NOT 90 IN_LIST NVFP4_ARCHS)
      message(FATAL_ERROR "JAX_NVFP4_EMULATE_SM120 runs on SM90: add 90a to JAX_NVFP4_CUDA_ARCHS.")
    endif()
    set(gencode -gencode=arch=compute_90a,code=sm_90a)
    set(emulation "--pre-include=${PROJECT_SOURCE_DIR}/tests/backends/emulation.cuh")
  endif()

  add_library(gemm_sm120 OBJECT ffi/kernels/gemm_sm120_128.cu ffi/kernels/gemm_sm120_256.cu
                                ffi/kernels/gemm_sm120_f32.cu)
  target_include_directories(gemm_sm120 PRIVATE "${fixed_include}" "${include}")
  target_compile_definitions(gemm_sm120 PRIVATE NDEBUG)
  target_compile_options(gemm_sm120 PRIVATE ${gencode} ${emulation} --expt-relaxed-constexpr)
  # Each file takes about 6 GB, so they compile one at a time however many cores there are. CUTLASS's kernel
  # spills a few words, which strict_nvcc.py would refuse; a test bounds them instead.
  set_property(GLOBAL APPEND PROPERTY JOB_POOLS cutlass=1)
  set_target_properties(gemm_sm120 PROPERTIES JOB_POOL_COMPILE cutlass CUDA_COMPILER_LAUNCHER "")
  target_link_libraries(${module} PRIVATE gemm_sm120)

  nvfp4_add_kernels(kernels_SM120 GENCODE ${gencode} SOURCES ffi/kernels/quantize_sm120.cu
                                                             ffi/kernels/swizzle_sm120.cu)
  target_sources(${module} PRIVATE ffi/bindings/sm120.cc ffi/handlers/sm120.cc)
  set_property(SOURCE ffi/bindings/sm120.cc
               PROPERTY COMPILE_DEFINITIONS NVFP4_SM120_EMULATED=$<BOOL:${JAX_NVFP4_EMULATE_SM120}>)

  # The module now holds code made from CUTLASS, whose licence asks that its notice go along.
  file(GLOB notice "${cutlass_package}/../nvidia_cutlass-*.dist-info/licenses/LICENSE.txt")
  if(NOT notice)
    message(FATAL_ERROR "The nvidia-cutlass package beside ${cutlass_package} has no LICENSE.txt.")
  endif()
  install(FILES "${notice}" DESTINATION jax_nvfp4/licenses RENAME CUTLASS.txt)
endfunction()
