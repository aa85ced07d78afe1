# libflashmem_jni.so, with the runtime and the text library inside. Gradle builds this folder with
# the NDK. For another JVM, FLASHMEM_ARCHIVE may name a libflashmem_static.a that is built already,
# with libflashmem_text_static.a beside it.
cmake_minimum_required(VERSION 3.18)
project(flashmem_jni LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)

add_library(flashmem_jni SHARED engine.cc request.cc text.cc)
set_target_properties(flashmem_jni PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_compile_features(flashmem_jni PRIVATE cxx_std_17)
target_compile_options(flashmem_jni PRIVATE -Wall -Wextra $<$<CONFIG:Release>:-O2>)
target_include_directories(flashmem_jni PRIVATE ../../include)
target_link_options(flashmem_jni PRIVATE "LINKER:-z,max-page-size=16384" "LINKER:--gc-sections"
                    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")

if(FLASHMEM_ARCHIVE)
  get_filename_component(folder "${FLASHMEM_ARCHIVE}" DIRECTORY)
  set(archives "${folder}/libflashmem_text_static.a" "${FLASHMEM_ARCHIVE}")
else()
  add_subdirectory(../.. runtime EXCLUDE_FROM_ALL)
  set(archives flashmem_text_static flashmem_static)
endif()
target_link_libraries(flashmem_jni PRIVATE ${archives} Threads::Threads ${CMAKE_DL_LIBS})

# The NDK has jni.h among its system headers. A JDK keeps it beside javac's folder.
if(NOT ANDROID)
  find_program(JAVAC javac HINTS ENV JAVA_HOME PATH_SUFFIXES bin REQUIRED)
  get_filename_component(javac "${JAVAC}" REALPATH)
  get_filename_component(jdk "${javac}/../.." ABSOLUTE)
  target_include_directories(flashmem_jni SYSTEM PRIVATE "${jdk}/include" "${jdk}/include/linux")
endif()
