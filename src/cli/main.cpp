// The `dropforge` program.
#include <CLI/CLI.hpp>
#include <exception>
#include <filesystem>
#include <iostream>
#include <new>
#include <string>
#include <vector>

#include "bench/report.h"
#include "bench/worker/callee.h"
#include "cli/bench.h"
#include "cli/dataset.h"
#include "cli/info.h"
#include "cli/report.h"
#include "cli/wiki.h"

namespace dropforge::cli {
namespace {

int run(int argc, char** argv) {
  // How `bench` starts the process that holds the library's kernels.
  if (argc == 4 && argv[1] == std::string_view("worker")) {
    return bench::serve_library(std::stoi(argv[2]), std::stoi(argv[3]));
  }
  CLI::App app("Inference kernels for hybrid language models, and the tool that proves them.",
               "dropforge");
  app.set_version_flag("--version", "dropforge " DROPFORGE_VERSION);
  app.require_subcommand(1);
  int status = kAllWell;
  add_bench_command(app, status);
  add_dataset_commands(app, status);
  add_info_command(app);
  add_report_command(app, status);
  add_wiki_command(app, status);
  try {
    app.parse(argc, argv);
  } catch (const CLI::RequiredError& error) {
    const std::vector<std::string> unknown = app.remaining(/*recurse=*/true);
    if (!unknown.empty()) std::cerr << "Not understood: " << bench::printable(unknown[0]) << "\n";
    std::cerr << error.what() << "\n\n" << app.help();
    return kBadInput;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kAllWell : kBadInput;
  }
  return status;
}

}  // namespace
}  // namespace dropforge::cli

int main(int argc, char** argv) {
  try {
    const int status = dropforge::cli::run(argc, argv);
    if (std::cout.flush()) return status;
    std::cerr << "dropforge: cannot write to standard output\n";
  } catch (const std::filesystem::filesystem_error& error) {
    std::string text = error.path1().empty() ? "an empty path" : error.path1();
    if (!error.path2().empty()) text.append(" to ").append(error.path2());
    std::cerr << "dropforge: " << dropforge::bench::printable(text) << ": "
              << error.code().message() << "\n";
  } catch (const std::bad_alloc&) {
    std::cerr << "dropforge: out of memory\n";
  } catch (const std::exception& error) {
    std::cerr << "dropforge: " << dropforge::bench::printable(error.what()) << "\n";
  }
  return dropforge::cli::kBadInput;
}
