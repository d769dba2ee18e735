# With `tilewright` on PATH:
#
#   cmake -S examples/c_app -B build/c_app && cmake --build build/c_app && build/c_app/blur_app
#
# To cross-compile, add -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DKERNEL_TARGET=aarch64.
cmake_minimum_required(VERSION 3.16)
project(blur_app C)

set(KERNEL_TARGET cpu CACHE STRING "What to compile the kernel for; `tilewright targets` lists the choices")
find_program(TILEWRIGHT tilewright)
if(NOT TILEWRIGHT)
  message(FATAL_ERROR "tilewright is not on PATH: activate its environment, or pass -DTILEWRIGHT=/path/to/tilewright")
endif()
find_package(Threads REQUIRED)

# Only this step needs Python. A project can just as well keep blur.h and blur.o beside its sources.
set(exported ${CMAKE_CURRENT_BINARY_DIR}/exported)
add_custom_command(
  OUTPUT ${exported}/blur.h ${exported}/blur.o
  COMMAND ${TILEWRIGHT} build ${CMAKE_CURRENT_SOURCE_DIR}/blur.py:blur --arg x=HxW:float32 --target ${KERNEL_TARGET}
          --output blur.twk
  COMMAND ${TILEWRIGHT} export blur.twk --output ${exported}
  DEPENDS blur.py
  VERBATIM)

add_executable(blur_app main.c ${exported}/blur.h ${exported}/blur.o)
target_include_directories(blur_app PRIVATE ${exported})
target_link_libraries(blur_app PRIVATE Threads::Threads m)
