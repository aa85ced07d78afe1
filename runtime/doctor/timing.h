// Timing a device: the routes from flash to its memory, and the user's own package.
#pragma once

#include "report.h"
#include "suite.h"

namespace doctor {

// Writes the check's package into `folder` for as long as it takes, and names the fastest route.
void time_routes(const flashmem_engine_options& options, const Suite& suite, const Check& check,
                 const std::string& folder, Report& report);

void time_package(const flashmem_engine_options& options, const std::string& path, Report& report);

}  // namespace doctor
