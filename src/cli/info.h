// `dropforge info`.
#pragma once

#include <CLI/CLI.hpp>

namespace dropforge::cli {

/// A part that is not active is no failure, so it leaves the exit status alone.
void add_info_command(CLI::App& app);

}  // namespace dropforge::cli
