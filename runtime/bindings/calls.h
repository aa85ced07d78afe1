// What the tvm-ffi modules share: calling the C API, and turning its failures into exceptions.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>

#include <memory>

#include "flashmem.h"
#include "refuse.h"

namespace flashmem {

inline flashmem_buffer host_buffer(const DLTensor* tensor) {
  if (tensor->device.device_type != kDLCPU || !tvm::ffi::IsContiguous(*tensor)) {
    refuse("a tensor is not contiguous host memory; copy it");
  }
  return {static_cast<char*>(tensor->data) + tensor->byte_offset, tvm::ffi::GetDataSize(*tensor)};
}

// The module of flashmem_text.h for a model. It and its conversations keep the model's handle.
tvm::ffi::Module open_text(const std::shared_ptr<flashmem_model>& model);

}  // namespace flashmem
