cmake_minimum_required(VERSION 3.20)

file(STRINGS nccl_prof/_version.py version_line REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(nccl_prof VERSION ${version} LANGUAGES CXX)

option(NCCL_PROF_TEST_PROGRAMS "Build the programs in tests/native" OFF)
option(NCCL_PROF_PORTABLE "Build for other machines, as `make wheel` does" OFF)
set(NCCL_PROF_SANITIZE "" CACHE STRING "A value for -fsanitize=")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_package(Threads REQUIRED)
if(NCCL_PROF_PORTABLE)
  # Zig's compiler takes some of the linker's options only after -Wl, and not after -Xlinker.
  set(CMAKE_CXX_LINKER_WRAPPER_FLAG "-Wl,")
  set(CMAKE_CXX_LINKER_WRAPPER_FLAG_SEP ",")
endif()

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE csrc)
target_compile_options(settings INTERFACE -Wall -Wextra)
target_link_libraries(settings INTERFACE Threads::Threads ${CMAKE_DL_LIBS})
if(NCCL_PROF_SANITIZE)
  target_compile_options(settings INTERFACE -fsanitize=${NCCL_PROF_SANITIZE} -fno-sanitize-recover=all -g -O1)
  target_compile_definitions(settings INTERFACE _GLIBCXX_ASSERTIONS)
  target_link_options(settings INTERFACE -fsanitize=${NCCL_PROF_SANITIZE})
endif()

# Adds a library that is loaded into someone's job. It exports only the symbols in the `exports` map.
function(add_job_library name exports)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE settings)
  # It must stay loaded: NCCL closes a plugin after its last communicator, while the writer thread lives on.
  # A library that Zig has linked also leaves its exit handlers behind when it is unloaded, and those would crash.
  target_link_options(${name} PRIVATE
    LINKER:-z,nodelete LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/${exports})
  if(NOT NCCL_PROF_SANITIZE)
    # Link the C++ runtime in, so that the library needs only libc and cannot clash with the job's runtime.
    target_compile_options(${name} PRIVATE -ffunction-sections -fdata-sections)
    target_link_options(${name} PRIVATE
      -static-libstdc++ -static-libgcc LINKER:--as-needed,--gc-sections,--no-undefined,-z,now)
  endif()
endfunction()

file(GLOB plugin_sources CONFIGURE_DEPENDS csrc/plugin/*.cc)
add_job_library(nccl-profiler-prof csrc/plugin/exports.map ${plugin_sources})
target_compile_definitions(nccl-profiler-prof PRIVATE NCCL_PROF_VERSION="${version}")

file(GLOB decoder_sources CONFIGURE_DEPENDS csrc/format/*.cc csrc/reader/*.cc)
add_library(decoder STATIC EXCLUDE_FROM_ALL ${decoder_sources})
target_link_libraries(decoder PUBLIC settings)
target_compile_options(decoder PRIVATE -fno-math-errno)  # So that rounding is one instruction.

file(GLOB host_sources CONFIGURE_DEPENDS csrc/host/*.cc)
add_library(host STATIC EXCLUDE_FROM_ALL ${host_sources} csrc/tape/lines.cc)
target_link_libraries(host PUBLIC settings)

file(GLOB sim_sources CONFIGURE_DEPENDS csrc/sim/*.cc)
add_library(sim STATIC EXCLUDE_FROM_ALL ${sim_sources})
target_link_libraries(sim PUBLIC host)

file(GLOB counters_sources CONFIGURE_DEPENDS csrc/counters/*.cc)
# Adds a counters library. The other arguments are the sources of its back end.
function(add_counters name)
  add_job_library(${name} csrc/counters/exports.map ${counters_sources} ${ARGN})
endfunction()

# Without Python, as when cross-compiling, only the plugin is built.
if(SKBUILD)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  # Each module has its own domain. In the portable wheel each also has its own C++ runtime, so one
  # module cannot translate another's exceptions.
  nanobind_add_module(_format NB_SUPPRESS_WARNINGS NB_DOMAIN nccl_prof_format NOMINSIZE
    csrc/python/columns.cc csrc/python/fields.cc csrc/python/format.cc csrc/python/reader.cc)
  target_link_libraries(_format PRIVATE decoder)
  nanobind_add_module(_labels NB_SUPPRESS_WARNINGS NB_DOMAIN nccl_prof_labels csrc/python/labels.cc)
  target_link_libraries(_labels PRIVATE settings)
  nanobind_add_module(_host NB_SUPPRESS_WARNINGS NB_DOMAIN nccl_sim_host
    csrc/python/host.cc csrc/python/listener.cc csrc/python/live.cc csrc/python/simulator.cc)
  target_link_libraries(_host PRIVATE sim)
  add_job_library(nccl-profiler-tape csrc/tape/exports.map csrc/tape/library.cc)
  target_link_libraries(nccl-profiler-tape PRIVATE host)
  add_library(cuda-stand-ins MODULE csrc/stand_ins/cuda.cc)
  add_library(guarded-heap MODULE csrc/stand_ins/guarded_heap.cc)
  target_compile_options(guarded-heap PRIVATE -fno-builtin)
  install(FILES csrc/include/nccl_prof.h DESTINATION nccl_prof)
  install(TARGETS _format _labels nccl-profiler-prof nccl-profiler-tape LIBRARY DESTINATION nccl_prof)
  install(TARGETS _host cuda-stand-ins guarded-heap LIBRARY DESTINATION nccl_sim)

  # Look for CUPTI in a CUDA toolkit or in NVIDIA's wheels. The build needs only its headers.
  file(GLOB in_wheels "${Python_SITELIB}/nvidia/cu*")
  set(cuda_homes $ENV{CUDA_HOME} $ENV{CUDA_PATH} ${in_wheels} /usr/local/cuda)
  find_path(CUPTI_HEADERS cupti_pmsampling.h HINTS ${cuda_homes} PATH_SUFFIXES include extras/CUPTI/include)
  find_path(CUDA_HEADERS cuda.h HINTS ${CUPTI_HEADERS} ${cuda_homes} PATH_SUFFIXES include)
  if(CUPTI_HEADERS AND CUDA_HEADERS)
    # On another machine, anyone might own the path at which this one has CUPTI.
    if(NOT NCCL_PROF_PORTABLE)
      file(GLOB cupti_libraries "${CUPTI_HEADERS}/../lib*/libcupti.so.??")
    endif()
    list(APPEND cupti_libraries libcupti.so)
    list(GET cupti_libraries 0 cupti_library)
    file(GLOB cupti_sources CONFIGURE_DEPENDS csrc/counters/cupti/*.cc)
    add_counters(nccl-prof-counters ${cupti_sources})
    target_include_directories(nccl-prof-counters SYSTEM PRIVATE ${CUPTI_HEADERS} ${CUDA_HEADERS})
    target_compile_definitions(nccl-prof-counters PRIVATE NCCL_PROF_CUPTI_WHEN_BUILT="${cupti_library}")
    install(TARGETS nccl-prof-counters LIBRARY DESTINATION nccl_prof)
  else()
    message(STATUS "CUPTI's headers were not found, so GPU metrics and PC sampling are left out")
  endif()
endif()

if(NCCL_PROF_TEST_PROGRAMS)
  add_executable(stress_plugin tests/native/stress_plugin.cc)
  target_link_libraries(stress_plugin PRIVATE host)
  add_executable(progress_engine tests/native/progress_engine.cc)
  target_link_libraries(progress_engine PRIVATE host)
  add_executable(polling_thread tests/native/polling_thread.cc)
  target_link_libraries(polling_thread PRIVATE host)
  add_counters(counters-double tests/native/counters_double.cc)
  add_executable(counters_races tests/native/counters_races.cc tests/native/counters_double.cc ${counters_sources})
  target_link_libraries(counters_races PRIVATE settings)
  add_executable(fuzz_decoder tests/native/fuzz_decoder.cc)
  target_link_libraries(fuzz_decoder PRIVATE decoder)
endif()
