# How a kernel family adds itself to the module.

# The -gencode flags for kernels that run on compute capability `oldest` and everything after it.
function(nvfp4_portable_gencode oldest result)
  set(flags "")
  foreach(arch IN LISTS NVFP4_ARCHS)
    if(arch GREATER_EQUAL NVFP4_PTX_ARCH AND arch GREATER_EQUAL oldest)
      list(APPEND newest sm_${arch})
    elseif(arch GREATER_EQUAL oldest)
      list(APPEND flags -gencode=arch=compute_${arch},code=sm_${arch})
    endif()
  endforeach()
  if(newest)
    list(JOIN newest "," newest)
    list(APPEND flags "-gencode=arch=compute_${NVFP4_PTX_ARCH},code=[${newest},compute_${NVFP4_PTX_ARCH}]")
  endif()
  set(${result} ${flags} PARENT_SCOPE)
endfunction()

# Compiles a family's KERNELS as the object library `name`, and adds its HOST sources, which lie under ffi/.
# Where the build is for none of the family's GPUs, it adds nothing. Those GPUs are given in one of two ways:
#
#   FROM 80                        that compute capability and all later ones
#   ARCHITECTURE 120f FOR 120 121  only the listed ones, with code for that architecture-specific target
function(nvfp4_add_family name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "FROM;ARCHITECTURE" "FOR;KERNELS;HOST")
  set(gencode "")
  if(arg_FROM)
    nvfp4_portable_gencode(${arg_FROM} gencode)
  endif()
  foreach(arch IN LISTS arg_FOR)
    if(arch IN_LIST NVFP4_ARCHS)
      set(gencode -gencode=arch=compute_${arg_ARCHITECTURE},code=sm_${arg_ARCHITECTURE})
    endif()
  endforeach()
  if(NOT gencode)
    return()
  endif()

  add_library(${name} OBJECT ${arg_KERNELS})
  target_compile_options(${name} PRIVATE ${gencode} --expt-relaxed-constexpr -Xptxas=-v)
  target_link_libraries(_native PRIVATE ${name})
  foreach(source IN LISTS arg_HOST)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY "${PROJECT_SOURCE_DIR}/ffi")
    target_sources(_native PRIVATE "${source}")
  endforeach()
endfunction()
