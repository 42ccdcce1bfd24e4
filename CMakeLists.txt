# Builds jax_nvfp4._native. `pip install .` drives this; docs/install.md lists the settings.
cmake_minimum_required(VERSION 3.26)
project(jax_nvfp4 LANGUAGES CXX)

option(JAX_NVFP4_EMULATE_SM120 "For tests: build the SM120 GEMM to run on SM90" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
include(cmake/toolchain.cmake)
include(cmake/architectures.cmake)

python_package_dir(nanobind nanobind_package)
find_package(nanobind CONFIG REQUIRED PATHS "${nanobind_package}/cmake" NO_DEFAULT_PATH)
if(NOT XLA_FFI_INCLUDE_DIR)
  python_package_dir(jaxlib jaxlib_package)
  set(XLA_FFI_INCLUDE_DIR "${jaxlib_package}/include")
endif()

include_directories(ffi)
include_directories(SYSTEM "${XLA_FFI_INCLUDE_DIR}" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS ffi/module.cc)
target_compile_options(_native PRIVATE -Wall -Wextra -ffp-contract=off)
# Our copy of the CUDA runtime is static and private: the module imports with no driver and beside any other.
target_link_options(_native PRIVATE -Wl,--exclude-libs,ALL)
install(TARGETS _native LIBRARY DESTINATION jax_nvfp4)

# Compiles .cu files into the module as the object library `name`, with the given -gencode flags.
function(nvfp4_add_kernels name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "GENCODE;SOURCES")
  add_library(${name} OBJECT ${arg_SOURCES})
  target_compile_options(${name} PRIVATE ${arg_GENCODE} --expt-relaxed-constexpr -Xptxas=-v)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

# A source file's name says which GPUs it serves. Where the build has none of them, the file is left out.
file(GLOB sources CONFIGURE_DEPENDS ffi/*.cc ffi/bindings/*.cc ffi/handlers/*.cc ffi/plan/*.cc ffi/kernels/*.cu)

function(nvfp4_add_family family sources gencode)
  if(NOT gencode)
    return()
  endif()
  set(kernels ${sources})
  list(FILTER kernels INCLUDE REGEX "\\.cu$")
  list(FILTER sources EXCLUDE REGEX "\\.cu$")
  target_sources(_native PRIVATE ${sources})
  if(kernels)
    nvfp4_add_kernels(kernels_${family} GENCODE ${gencode} SOURCES ${kernels})
  endif()
endfunction()

list(FILTER sources EXCLUDE REGEX "sm120[^/]*$")  # cmake/cutlass.cmake adds these.
foreach(family 80 90)
  set(sources_sm${family} ${sources})
  list(FILTER sources_sm${family} INCLUDE REGEX "sm${family}[^/]*$")
  list(FILTER sources EXCLUDE REGEX "sm${family}[^/]*$")
endforeach()

nvfp4_portable_gencode(75 gencode_sm75)
nvfp4_portable_gencode(80 gencode_sm80)
if(90 IN_LIST NVFP4_ARCHS)
  set(gencode_sm90 "-gencode=arch=compute_90a,code=[sm_90a,compute_90a]")
endif()
nvfp4_add_family(SM75 "${sources}" "${gencode_sm75}")
nvfp4_add_family(SM80 "${sources_sm80}" "${gencode_sm80}")
nvfp4_add_family(SM90 "${sources_sm90}" "${gencode_sm90}")
if(120 IN_LIST NVFP4_ARCHS OR 121 IN_LIST NVFP4_ARCHS OR JAX_NVFP4_EMULATE_SM120)
  include(cmake/cutlass.cmake)
  jax_nvfp4_add_sm120(_native)
endif()

list(JOIN NVFP4_ARCHS "," archs)
set_property(SOURCE ffi/module.cc PROPERTY COMPILE_DEFINITIONS "NVFP4_ARCHS=${archs}")
target_compile_definitions(_native PRIVATE NVFP4_PTX_ARCH=${NVFP4_PTX_ARCH})
