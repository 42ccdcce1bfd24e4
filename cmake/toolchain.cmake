# Enables CUDA with the compiler from NVIDIA's Python packages, or with the one that CUDACXX names.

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
