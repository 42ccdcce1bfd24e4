# The SM120 path. CUTLASS's headers come from its Python package.

if(JAX_NVFP4_EMULATE_SM120)
  if(NOT 90 IN_LIST NVFP4_ARCHS)
    message(FATAL_ERROR "JAX_NVFP4_EMULATE_SM120 runs on SM90: add 90a to JAX_NVFP4_CUDA_ARCHS.")
  endif()
  set(architecture 90a FOR 90)
else()
  set(architecture 120f FOR 120 121)  # Plain sm_120 also compiles, to a kernel that writes nothing.
endif()

nvfp4_add_family(sm120 ARCHITECTURE ${architecture} KERNELS quantize.cu swizzle.cu unaligned.cu
                 HOST handlers/sm120.cc bindings/sm120.cc)
nvfp4_add_family(sm120_cutlass ARCHITECTURE ${architecture} KERNELS gemm_128.cu gemm_256.cu gemm_f32.cu)
if(NOT TARGET sm120_cutlass)
  return()
endif()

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

python_package_dir(cutlass_library cutlass_package)
set(include "${cutlass_package}/source/include")
nvfp4_fix_cutlass_header("${include}" fixed_include)
target_include_directories(sm120_cutlass PRIVATE "${fixed_include}" "${include}")
target_compile_definitions(sm120_cutlass PRIVATE NDEBUG)
if(JAX_NVFP4_EMULATE_SM120)
  target_compile_options(sm120_cutlass PRIVATE "--pre-include=${PROJECT_SOURCE_DIR}/tests/backends/emulation.cuh")
endif()
target_compile_definitions(_native PRIVATE NVFP4_SM120_EMULATED=$<BOOL:${JAX_NVFP4_EMULATE_SM120}>)

# Each file takes about 6 GB, so they compile one at a time however many cores there are. CUTLASS's kernel
# spills a few words, which strict_nvcc.py would refuse; a test bounds them instead.
set_property(GLOBAL APPEND PROPERTY JOB_POOLS cutlass=1)
set_target_properties(sm120_cutlass PROPERTIES JOB_POOL_COMPILE cutlass CUDA_COMPILER_LAUNCHER "")

# The module now holds code made from CUTLASS, whose licence asks that its notice go along.
file(GLOB notice "${cutlass_package}/../nvidia_cutlass-*.dist-info/licenses/LICENSE.txt")
if(NOT notice)
  message(FATAL_ERROR "The nvidia-cutlass package beside ${cutlass_package} has no LICENSE.txt.")
endif()
install(FILES "${notice}" DESTINATION jax_nvfp4/licenses RENAME CUTLASS.txt)
