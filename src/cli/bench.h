// `dropforge bench`.
#pragma once

#include <CLI/CLI.hpp>
#include <string>

namespace dropforge::cli {

constexpr int kAllWell = 0;
constexpr int kCheckFailed = 1;  ///< or nothing was found
constexpr int kBadInput = 2;     ///< bad usage, or unreadable input

/// The one that is given, or else that of the environment which pip put this program in.
std::string choose_python(const std::string& given);

/// When it runs it sets `status`, or throws for input that cannot be used.
void add_bench_command(CLI::App& app, int& status);

}  // namespace dropforge::cli
