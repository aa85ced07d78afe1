# Builds libflashmem.so from this folder alone. It needs a C++17 compiler and nothing else.
cmake_minimum_required(VERSION 3.18)
project(flashmem_runtime LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
add_library(flashmem_objects OBJECT ${sources})
set_target_properties(
  flashmem_objects PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden
                              VISIBILITY_INLINES_HIDDEN ON)
target_compile_features(flashmem_objects PUBLIC cxx_std_17)
target_compile_definitions(flashmem_objects PRIVATE _FILE_OFFSET_BITS=64)
target_compile_options(flashmem_objects PRIVATE -Wall -Wextra -ffunction-sections -fdata-sections)
target_include_directories(flashmem_objects PUBLIC include src)
target_link_libraries(flashmem_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# Android 15 and later may run on 16 KiB pages.
target_link_options(flashmem_objects PUBLIC "LINKER:-z,max-page-size=16384" "LINKER:--gc-sections")

add_library(flashmem SHARED)
target_link_libraries(flashmem PRIVATE flashmem_objects)
target_include_directories(flashmem PUBLIC include)
target_link_options(flashmem PRIVATE
                    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

# For a library that has the runtime inside it.
add_library(flashmem_static STATIC)
target_link_libraries(flashmem_static PRIVATE flashmem_objects)
