# Configured by tools/native.py, which writes generated/ in the build folder from the instance table.
cmake_minimum_required(VERSION 3.25.2)

set(GENERATED "${CMAKE_BINARY_DIR}/generated")
if(NOT EXISTS "${GENERATED}/settings.cmake")
  message(FATAL_ERROR "Build with `make build` or `pip install .`, which generate the kernel instances first.")
endif()
include("${GENERATED}/settings.cmake")

set(GPU ${ATTNMUX_LANGUAGE})
if(GPU STREQUAL "HIP")
  set(CMAKE_HIP_ARCHITECTURES ${ATTNMUX_ck_ARCHITECTURES})
  # A runtime from conda needs a newer libstdc++ than the linker finds; it finds its own when it is loaded.
  set(CMAKE_HIP_FLAGS_INIT "--rocm-path=${CMAKE_HIP_COMPILER_ROCM_ROOT} -Wl,--allow-shlib-undefined")
  string(APPEND CMAKE_HIP_FLAGS_INIT " -Wno-unused-command-line-argument")
  # ROCm from pip keeps the device libraries where --rocm-path does not lead.
  set(bitcode "${CMAKE_HIP_COMPILER_ROCM_ROOT}/lib/llvm/amdgcn/bitcode")
  if(EXISTS "${bitcode}")
    string(APPEND CMAKE_HIP_FLAGS_INIT " --rocm-device-lib-path=${bitcode}")
  endif()
else()
  # NVIDIA's Python packages keep the runtime in lib, where their own nvcc does not look.
  get_filename_component(toolkit "${CMAKE_CUDA_COMPILER}/../.." ABSOLUTE)
  if(EXISTS "${toolkit}/lib/libcudart_static.a")
    set(ENV{LIBRARY_PATH} "${toolkit}/lib")
    add_link_options("-L${toolkit}/lib")  # link_directories would drop what the line above makes implicit
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
endif()
project(attnmux LANGUAGES CXX ${GPU})

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_${GPU}_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_${GPU}_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# The running torch has loaded libtorch_cpu already; a path to the build's torch would name the wrong one.
set(CMAKE_SKIP_RPATH ON)
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_COMPILER_LAUNCHER sh "${PROJECT_SOURCE_DIR}/tools/keep_log.sh")

if(GPU STREQUAL "HIP")
  set(ARCH_ROOT "${PROJECT_SOURCE_DIR}/hip")
else()
  set(ARCH_ROOT "${PROJECT_SOURCE_DIR}/cuda")
endif()
include_directories("${ARCH_ROOT}" "${ATTNMUX_KERNEL_TREE}")
include_directories(SYSTEM ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
add_compile_options(-O3
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=-v>"
  # Products that must be rounded stay apart from the sums after them, LDS is read under several types, and fp32
  # atomics use the hardware's addition. The SLP vectoriser would make packed fp32, which cannot overlap an MFMA.
  "$<$<COMPILE_LANGUAGE:HIP>:-ffp-contract=on;-fno-strict-aliasing;-munsafe-fp-atomics;-fno-slp-vectorize>")
if(ATTNMUX_DEBUG)
  add_compile_definitions(ATTNMUX_DEBUG)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>")
endif()
if(ATTNMUX_DISABLED)
  list(JOIN ATTNMUX_DISABLED + sum)
  add_compile_definitions(ATTNMUX_DISABLED=${sum})  # see cuda/common/built.h
endif()

# Small sources cost little but their headers, so they are compiled together, like the instances.
function(join_sources result name)
  list(TRANSFORM ARGN REPLACE "^.+$" "#include \"\\0\"\n")
  string(JOIN "" text ${ARGN})
  file(CONFIGURE OUTPUT "joined/${name}" CONTENT "${text}" @ONLY)
  set(${result} "${CMAKE_BINARY_DIR}/joined/${name}" PARENT_SCOPE)
endfunction()

file(GLOB BINDING_SOURCES CONFIGURE_DEPENDS cuda/binding/*.cpp)
join_sources(BINDING_SOURCES binding.cpp ${BINDING_SOURCES})

foreach(name IN LISTS ATTNMUX_LIBRARIES)
  # The binding alone sees torch. It is compiled once for each library, under that library's op namespace.
  add_library(${name}_binding OBJECT ${BINDING_SOURCES})
  if(ATTNMUX_${name}_FOLDER STREQUAL "portable" AND NOT "paged" IN_LIST ATTNMUX_DISABLED)
    target_sources(${name}_binding PRIVATE cuda/binding/serving/cache_ops.cpp cuda/binding/serving/merge_ops.cpp
                   cuda/binding/serving/second_pass_ops.cpp)
  endif()
  if(NOT name STREQUAL "aotriton" AND NOT "paged" IN_LIST ATTNMUX_DISABLED)
    target_sources(${name}_binding PRIVATE cuda/binding/serving/prefill_ops.cpp)
  endif()
  if(name STREQUAL "hopper" AND ATTNMUX_EIGHT_BIT)
    target_sources(${name}_binding PRIVATE cuda/binding/hopper/eight_bit_ops.cpp)
  endif()
  if(name STREQUAL "aotriton")
    target_sources(${name}_binding PRIVATE cuda/binding/aotriton/jvp_ops.cpp)
  endif()
  set_target_properties(${name}_binding PROPERTIES CXX_STANDARD 17)
  target_include_directories(${name}_binding PRIVATE cuda)
  target_include_directories(${name}_binding SYSTEM PRIVATE "${ATTNMUX_TORCH}/include")
  target_compile_definitions(${name}_binding PRIVATE
    USE_CUDA TORCH_TARGET_VERSION=0x020a000000000000 ATTNMUX_OPS=_attnmux_${name})

  add_library(attnmux_${name} SHARED $<TARGET_OBJECTS:${name}_binding>)
  if(name STREQUAL "aotriton")
    # Only a launcher, which takes types from the vendor's headers and links to none of its libraries.
    string(TOLOWER ${GPU} vendor)
    set(sources arguments.cpp features.cpp images.cpp launch.cpp driver_${vendor}.cpp)
    list(TRANSFORM sources PREPEND aotriton/launcher/)
    target_include_directories(attnmux_${name} PRIVATE cuda)
    if(GPU STREQUAL "HIP")
      target_include_directories(attnmux_${name} SYSTEM PRIVATE "${CMAKE_HIP_COMPILER_ROCM_ROOT}/include")
      target_compile_definitions(attnmux_${name} PRIVATE __HIP_PLATFORM_AMD__)
    endif()
  else()
    set(folder "${ATTNMUX_KERNEL_TREE}/${ATTNMUX_${name}_FOLDER}")
    file(GLOB_RECURSE common CONFIGURE_DEPENDS "${ARCH_ROOT}/arch/*.cu" "${ATTNMUX_KERNEL_TREE}/common/*.cu"
      "${folder}/host.cu")
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${GENERATED}/${name}/units/*.cu" "${folder}/*.cu")
    list(REMOVE_ITEM sources ${common})
    join_sources(common ${name}/common.cu ${common})
    # These of the portable kernels serve Hopper too.
    file(GLOB for_all CONFIGURE_DEPENDS "${ATTNMUX_KERNEL_TREE}/portable/prefill/*.cu"
      "${ATTNMUX_KERNEL_TREE}/portable/backward/*_gradient.cu")
    list(FILTER for_all EXCLUDE REGEX "/prefill/stages[.]cu$")
    list(APPEND sources "${common}" ${for_all})
    if("backward" IN_LIST ATTNMUX_DISABLED OR "bias" IN_LIST ATTNMUX_DISABLED)
      list(FILTER sources EXCLUDE REGEX "/backward/[a-z]+_gradient[.]cu$")
    endif()
    if("paged" IN_LIST ATTNMUX_DISABLED)
      list(FILTER sources EXCLUDE REGEX "/portable/(decode|prefill|serving)/")
    endif()
    if(NOT ATTNMUX_EIGHT_BIT)
      list(FILTER sources EXCLUDE REGEX "/hopper/eight_bit/")
    endif()
    set_source_files_properties(${sources} PROPERTIES LANGUAGE ${GPU})
  endif()
  target_sources(attnmux_${name} PRIVATE ${sources})
  target_include_directories(attnmux_${name} PRIVATE "${GENERATED}/${name}")
  foreach(code IN LISTS ATTNMUX_${name}_ARCHITECTURES)
    string(REPLACE sm_ compute_ arch ${code})
    target_compile_options(attnmux_${name} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=${arch},code=${code}>")
  endforeach()
  target_link_libraries(attnmux_${name} PRIVATE "${ATTNMUX_TORCH}/lib/libtorch_cpu.so" ${CMAKE_DL_LIBS})
  # A missing symbol fails here and not at a user's first call, and our cudart stays apart from torch's.
  target_link_options(attnmux_${name} PRIVATE "LINKER:--no-undefined,--exclude-libs,ALL")
endforeach()
