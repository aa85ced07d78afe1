// What the bindings that are linked with the runtime may use beyond flashmem.h.
#pragma once

#include <vector>

#include "flashmem.h"

namespace flashmem {

// flashmem_run, with a trace that grows as far as the run's loops take it.
flashmem_status run_traced(flashmem_model* model, const flashmem_run_options& options,
                           std::vector<flashmem_span>& spans);

}  // namespace flashmem
