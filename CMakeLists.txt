cmake_minimum_required(VERSION 3.21)
project(tapeflow LANGUAGES CXX)

option(TAPEFLOW_WERROR "Treat compiler warnings as errors" OFF)
set(TAPEFLOW_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/*.cpp)
python_add_library(_native MODULE WITH_SOABI ${sources})
target_include_directories(_native PRIVATE native)
target_compile_features(_native PRIVATE cxx_std_17)
target_compile_options(_native PRIVATE -Wall -Wextra $<$<BOOL:${TAPEFLOW_WERROR}>:-Werror>)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(_native PROPERTIES CXX_VISIBILITY_PRESET hidden)

# These unroll their own loops, and -O3 makes them several times slower to build. A square root that
# may set errno is not vectorized.
file(GLOB vectorized CONFIGURE_DEPENDS native/linalg/batches_*.cpp)
set_source_files_properties(${vectorized} PROPERTIES
                            COMPILE_OPTIONS "-O2;-ftree-vectorize;-fno-math-errno")

if(TAPEFLOW_SANITIZE)
  set(checks -fsanitize=${TAPEFLOW_SANITIZE} -fno-sanitize-recover=all)
  target_compile_definitions(_native PRIVATE TAPEFLOW_SANITIZE _GLIBCXX_ASSERTIONS)
  target_compile_options(_native PRIVATE ${checks} -O1 -g1 -fno-omit-frame-pointer)
  target_link_options(_native PRIVATE ${checks})
endif()

install(TARGETS _native DESTINATION tapeflow/_src)
