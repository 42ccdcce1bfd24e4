# Enables CUDA with the compiler from NVIDIA's Python packages, or with the one that CUDACXX names.

# The folder of an installed Python package, found without importing it.
function(python_package_dir package result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "The build needs the Python package ${package}: see build.requires in pyproject.toml.")
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

if(NOT DEFINED ENV{CUDACXX})
  python_package_dir(nvidia.cu13 cuda_root)
  set(CMAKE_CUDA_COMPILER "${cuda_root}/bin/nvcc")
  # This nvcc looks for its libraries in lib64, and the packages put them in lib.
  set(CMAKE_CUDA_FLAGS_INIT "-L\"${cuda_root}/lib\"")
  link_directories("${cuda_root}/lib")
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)  # Each group of kernels has its own -gencode flags.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
set(CMAKE_CUDA_COMPILER_LAUNCHER "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/strict_nvcc.py")
