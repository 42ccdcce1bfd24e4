# Reads JAX_NVFP4_CUDA_ARCHS into NVFP4_ARCHS, a sorted list of compute capabilities such as 80;90.

set(requested "$ENV{JAX_NVFP4_CUDA_ARCHS}")
if(requested STREQUAL "")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE present RESULT_VARIABLE failed ERROR_QUIET)
  string(REGEX MATCHALL "(7\\.5|([89]|[1-9][0-9])\\.[0-9])" requested "${present}")
  if(failed OR NOT requested)  # Images are often built where there is no GPU.
    set(requested all)
  endif()
endif()
if(requested STREQUAL "all")
  set(requested 75 80 90 100 120)
endif()

string(REGEX MATCHALL "[^;, ]+" requested "${requested}")
foreach(entry IN LISTS requested)
  string(REGEX REPLACE "\\.|[af]$" "" arch "${entry}")
  if(NOT arch MATCHES "^[0-9]+$" OR arch LESS 75)
    message(FATAL_ERROR "JAX_NVFP4_CUDA_ARCHS holds '${entry}'. It must be 'all', 'cpu', 'none', or "
                        "compute capabilities from 75 up, such as '80,90a'.")
  endif()
  list(APPEND NVFP4_ARCHS ${arch})
endforeach()
list(REMOVE_DUPLICATES NVFP4_ARCHS)
list(SORT NVFP4_ARCHS COMPARE NATURAL)
message(STATUS "Building kernels for compute capabilities ${NVFP4_ARCHS}")

# The portable kernels use nothing newer than SM90 has, so later GPUs share its PTX, which saves the compiler's
# slowest pass. The newest PTX is embedded too, for GPUs that have no machine code here.
list(GET NVFP4_ARCHS -1 NVFP4_PTX_ARCH)
if(NVFP4_PTX_ARCH GREATER 90)
  set(NVFP4_PTX_ARCH 90)
endif()
