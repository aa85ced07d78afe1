# Builds libflashmem.so and libflashmem_text.so from this folder, with a C++17 compiler alone.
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
# -O3 would add a fifth to the library, and only the checksum gains from it.
target_compile_options(flashmem_objects PRIVATE $<$<CONFIG:Release>:-O2>)
set_source_files_properties(src/base/checksum.cc PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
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

# libflashmem_text.so calls the core through its C API alone.
file(GLOB_RECURSE text_sources CONFIGURE_DEPENDS text/*.cc)
add_library(flashmem_text_objects OBJECT ${text_sources})
set_target_properties(
  flashmem_text_objects PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden
                                   VISIBILITY_INLINES_HIDDEN ON)
target_compile_features(flashmem_text_objects PUBLIC cxx_std_17)
target_compile_definitions(flashmem_text_objects PRIVATE _FILE_OFFSET_BITS=64)
target_compile_options(flashmem_text_objects PRIVATE -Wall -Wextra -ffunction-sections -fdata-sections)
# -O3 would add a tenth to the library for these, which take little of a reply's time.
file(GLOB compact_sources CONFIGURE_DEPENDS text/template*.cc text/tokenizer*.cc text/saving.cc
     text/transcript.cc)
set_source_files_properties(${compact_sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
target_include_directories(flashmem_text_objects PUBLIC include PRIVATE src)

# It has copies of its own of two of the core's helpers, which the core does not export.
add_library(flashmem_text SHARED src/base/checksum.cc src/base/file.cc)
set_target_properties(flashmem_text PROPERTIES INSTALL_RPATH "$ORIGIN")
target_compile_definitions(flashmem_text PRIVATE _FILE_OFFSET_BITS=64)
target_include_directories(flashmem_text PRIVATE src)
target_link_libraries(flashmem_text PRIVATE flashmem_text_objects Threads::Threads PUBLIC flashmem)
target_link_options(flashmem_text PRIVATE "LINKER:-z,max-page-size=16384" "LINKER:--gc-sections"
                    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

# Link this before flashmem_static, which has those helpers.
add_library(flashmem_text_static STATIC)
target_link_libraries(flashmem_text_static PRIVATE flashmem_text_objects)
