# What joins the runtime to TVM. The wheel's build includes this folder; flashmem_tvm/runtime/toolchain.py
# builds it on its own for another machine, with TVM_FFI_INCLUDE_DIRS set.
cmake_minimum_required(VERSION 3.18)
project(flashmem_in_tvm LANGUAGES CXX)

set(exports "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/../bindings/tvm_ffi.map")

function(add_tvm_library name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${name} PRIVATE _FILE_OFFSET_BITS=64)
  target_compile_options(${name} PRIVATE -Wall -Wextra)
  target_link_libraries(${name} PRIVATE tvm_ffi::shared)
  # Signal handlers and registered functions point into these libraries, so they never unload.
  target_link_options(${name} PRIVATE ${exports} "LINKER:-z,nodelete"
                      "LINKER:-z,max-page-size=16384")
endfunction()

if(NOT TARGET tvm_ffi::shared)
  add_subdirectory(.. runtime)
  # The other machine has the real libtvm_ffi.so. An empty one is enough to record the dependency.
  file(CONFIGURE OUTPUT empty.cc CONTENT "")
  add_library(tvm_ffi SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cc)
  target_include_directories(tvm_ffi SYSTEM INTERFACE ${TVM_FFI_INCLUDE_DIRS})
  target_compile_features(tvm_ffi INTERFACE cxx_std_17)
  target_link_options(tvm_ffi INTERFACE "LINKER:--no-as-needed" "LINKER:-z,undefs")
  add_library(tvm_ffi::shared ALIAS tvm_ffi)
  add_tvm_library(flashmem_ffi ../bindings/tvm_ffi.cc ../bindings/text.cc)
  target_link_libraries(flashmem_ffi PRIVATE flashmem_objects flashmem_text_objects)
endif()

add_subdirectory(../doctor doctor)

# Sent to an RPC server in every session, so it is small and holds nothing of the runtime.
add_tvm_library(flashmem_rpc rpc_agent.cc session_guard.cc upload_cache.cc)
find_package(Threads REQUIRED)
target_link_libraries(flashmem_rpc PRIVATE Threads::Threads)

# Opens the libraries that `export_library` writes after `flashmem.transform`.
add_tvm_library(flashmem_tvm executor.cc linked_package.cc)
target_link_libraries(flashmem_tvm PRIVATE flashmem_objects)

install(TARGETS flashmem_rpc flashmem_tvm LIBRARY DESTINATION flashmem_tvm/runtime/native/lib)
install(DIRECTORY . DESTINATION flashmem_tvm/runtime/native/tvm)
