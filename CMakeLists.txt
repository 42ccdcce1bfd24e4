# Builds jax_nvfp4._cpu and, with CUDA, jax_nvfp4._native.
# `pip install .` drives this; docs/install.md lists the settings.
cmake_minimum_required(VERSION 3.26)
project(jax_nvfp4 LANGUAGES CXX)

option(JAX_NVFP4_EMULATE_SM120 "For tests: build the SM120 GEMM to run on SM90" OFF)
option(JAX_NVFP4_BENCHMARK_KERNELS "For benchmarks: add the kernel that only reads" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
include(cmake/packages.cmake)
if(NOT "$ENV{JAX_NVFP4_CUDA_ARCHS}" STREQUAL "cpu")
  include(cmake/toolchain.cmake)
  include(cmake/architectures.cmake)
endif()

python_package_dir(nanobind nanobind_package)
find_package(nanobind CONFIG REQUIRED PATHS "${nanobind_package}/cmake" NO_DEFAULT_PATH)
if(NOT XLA_FFI_INCLUDE_DIR)
  python_package_dir(jaxlib jaxlib_package)
  set(XLA_FFI_INCLUDE_DIR "${jaxlib_package}/include")
endif()

include_directories(ffi)
include_directories(SYSTEM "${XLA_FFI_INCLUDE_DIR}" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

# The checks of XLA's buffers, which both modules hold.
add_library(parsing OBJECT ffi/handlers/buffers.cc ffi/handlers/problem.cc)
target_compile_options(parsing PRIVATE -Wall -Wextra -fvisibility=hidden)

# Handlers run on every call outside a CUDA graph, so they are optimized for speed, not for size.
function(nvfp4_add_module name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${ARGN})
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=off)
  target_link_libraries(${name} PRIVATE parsing)
  install(TARGETS ${name} LIBRARY DESTINATION jax_nvfp4)
endfunction()

# Each vector path enables its own instructions, function by function, so no flag here names a CPU.
file(GLOB cpu_kernels CONFIGURE_DEPENDS ffi/kernels/cpu/*.cc)
nvfp4_add_module(_cpu ffi/handlers/cpu.cc ffi/handlers/cpu_attention.cc ${cpu_kernels})
if(NOT NVFP4_ARCHS)
  return()
endif()

nvfp4_add_module(_native ffi/module.cc)
# Our copy of the CUDA runtime is static and private: the module imports with no driver and beside any other.
target_link_options(_native PRIVATE -Wl,--exclude-libs,ALL)

file(GLOB planners CONFIGURE_DEPENDS ffi/plan/*.cc)
target_sources(_native PRIVATE ${planners} ffi/bindings/plan.cc ffi/handlers/handler.cc)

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
