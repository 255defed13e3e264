// Where `run --output` puts a run's results.
#pragma once

#include <string>
#include <vector>

#include "outputs.h"
#include "tensor_files.h"

namespace crossfuse::cli {

// One file that holds all the results, or a .npy file for each. An empty path gives none.
absl::StatusOr<std::vector<std::string>> ReserveResults(const std::string& path,
                                                        const std::vector<std::string>& names,
                                                        Outputs& outputs);
Outputs::Files EncodeResults(const std::vector<std::string>& paths, const NamedTensors& results);

}  // namespace crossfuse::cli
