# The doctor, with the runtime inside. flashmem_tvm/tools/doctor appends its checks to a copy.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(flashmem_doctor ${sources})
target_compile_definitions(flashmem_doctor PRIVATE _FILE_OFFSET_BITS=64)
target_compile_options(flashmem_doctor PRIVATE -Wall -Wextra)
target_link_libraries(flashmem_doctor PRIVATE flashmem_objects flashmem_text_objects)
target_link_options(flashmem_doctor PRIVATE -s)

install(TARGETS flashmem_doctor RUNTIME DESTINATION flashmem_tvm/runtime/native/lib)
install(DIRECTORY . DESTINATION flashmem_tvm/runtime/native/doctor)
