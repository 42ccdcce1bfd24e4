# Builds jax_nvfp4._native. `pip install .` drives this; docs/install.md lists the settings.
cmake_minimum_required(VERSION 3.26)
project(jax_nvfp4 LANGUAGES CXX)

option(JAX_NVFP4_EMULATE_SM120 "For tests: build the SM120 GEMM to run on SM90" OFF)
option(JAX_NVFP4_BENCHMARK_KERNELS "For benchmarks: add the kernel that only reads" OFF)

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

# Handlers run on every call outside a CUDA graph, so they are optimized for speed, not for size.
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ffi/module.cc)
target_compile_options(_native PRIVATE -Wall -Wextra -ffp-contract=off)
# Our copy of the CUDA runtime is static and private: the module imports with no driver and beside any other.
target_link_options(_native PRIVATE -Wl,--exclude-libs,ALL)
install(TARGETS _native LIBRARY DESTINATION jax_nvfp4)

file(GLOB planners CONFIGURE_DEPENDS ffi/plan/*.cc)
target_sources(_native PRIVATE ${planners} ffi/bindings/plan.cc ffi/handlers/handler.cc ffi/handlers/buffers.cc
                               ffi/handlers/matmul.cc)

# Each kernel family declares its own sources and architectures, with nvfp4_add_family.
include(cmake/families.cmake)
file(GLOB families CONFIGURE_DEPENDS ffi/kernels/*/CMakeLists.txt)
foreach(family IN LISTS families)
  cmake_path(GET family PARENT_PATH folder)
  add_subdirectory("${folder}")
endforeach()
if(JAX_NVFP4_BENCHMARK_KERNELS)
  add_subdirectory(benchmarks/floor)
endif()

list(JOIN NVFP4_ARCHS "," archs)
set_property(SOURCE ffi/module.cc PROPERTY COMPILE_DEFINITIONS "NVFP4_ARCHS=${archs}")
target_compile_definitions(_native PRIVATE NVFP4_PTX_ARCH=${NVFP4_PTX_ARCH})
