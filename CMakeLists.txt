# Builds opera_kernels._C. setup.py runs this.
cmake_minimum_required(VERSION 3.25)
project(opera_kernels LANGUAGES CXX)

option(OPERA_CUDA "Build the CUDA kernels" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# A target takes its architectures when it is created, so this comes first.
if(OPERA_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Machine code for Turing to Hopper, and PTX that the driver compiles for later chips.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  endif()
  enable_language(CUDA)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
# On Linux, GCC's OpenMP is the one that torch has already loaded, so the two share one pool of threads.
# Any other would be a second runtime in the process.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND LINUX)
  find_package(OpenMP COMPONENTS CXX)
endif()

set(isas portable)
set(flags_avx2 -mavx2 -mfma -mf16c)
set(flags_avx512 ${flags_avx2} -mavx512f)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  list(APPEND isas avx2 avx512)
  add_compile_definitions(OPERA_X86)
endif()

file(GLOB host_sources CONFIGURE_DEPENDS csrc/*.cpp)
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
pybind11_add_module(_C NO_EXTRAS ${host_sources})

# Of the copies of a standard-library function the linker keeps the first, so the most portable one must come first.
foreach(isa IN LISTS isas)
  add_library(${isa} OBJECT ${cpu_sources})
  target_compile_definitions(${isa} PRIVATE OPERA_ISA=${isa})
  target_compile_options(${isa} PRIVATE ${flags_${isa}} -ffp-contract=fast -fno-math-errno)
  target_link_libraries(${isa} PUBLIC $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  target_link_libraries(_C PRIVATE ${isa})
endforeach()

if(OPERA_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
  target_sources(_C PRIVATE ${cuda_sources})
  target_compile_definitions(_C PRIVATE OPERA_CUDA)
  # Flushing subnormals makes exp2f a single instruction.
  target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--ftz=true>)
  set_target_properties(_C PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
endif()
