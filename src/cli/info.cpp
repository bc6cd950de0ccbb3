#include "cli/info.h"

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "bench/hardware.h"
#include "bench/process.h"
#include "bench/report.h"
#include "cli/bench.h"
#include "core/device.h"
#include "dataset/write.h"
#include "dropforge/error.h"
#include "dropforge/webgpu.h"

namespace dropforge::cli {
namespace {

using bench::Json;

struct InfoOptions {
  std::string python;
  bool json = false;
};

struct Part {
  std::string name;
  bool active = false;
  std::string detail;  ///< what it is, or why it is not active
};

void to_json(Json& json, const Part& part) {
  json = {{"name", part.name}, {"active", part.active}, {"detail", part.detail}};
}

void from_json(const Json& json, Part& part) {
  part = {json.at("name"), json.at("active"), json.at("detail")};
}

template <class Describe>
Part probe_device(const std::string& name, Describe describe) {
  try {
    return {name, true, describe()};
  } catch (const DeviceError& error) {
    return {name, false, error.what()};
  }
}

std::string describe_card(int index) {
  const DeviceFacts& card = device_facts(index);
  return card.name + ", sm_" + std::to_string(card.compute_capability) + ", " +
         std::to_string(card.multiprocessors) + " SMs: " +
         (card.compute_capability == 90 ? "the tuned kernels" : "only the general kernels");
}

std::vector<Part> probe_devices() {
  std::vector<Part> parts{{"cpu", true, bench::cpu_name()}};
  // If there is no card, to ask for the first gives the reason.
  for (int i = 0; i < std::max(cuda_device_count(), 1); ++i) {
    parts.push_back(probe_device("cuda:" + std::to_string(i), [&] { return describe_card(i); }));
  }
  parts.push_back(probe_device("webgpu", [] {
    const webgpu::Gpu gpu;
    return gpu.name() + (gpu.is_software() ? ", which runs on the CPU" : "");
  }));
  return parts;
}

/// See python/dropforge/_info.py.
std::vector<Part> probe_python(const std::string& python) {
  try {
    bench::Process process({python, "-m", "dropforge._info"});
    const bench::Patience patience{std::chrono::minutes(2), bench::Clock::time_point::max()};
    return process.ask(Json::object(), patience).at("parts");
  } catch (const bench::Failure& failure) {
    return {{"python", false, "no dropforge package answers in " + python + ": " + failure.what()}};
  }
}

void print(const std::vector<Part>& parts) {
  std::cout << "dropforge " DROPFORGE_VERSION "\n" << std::left;
  for (const auto& [name, active, detail] : parts) {
    const std::size_t end = std::min(detail.find('\n'), detail.size());
    std::cout << std::setw(14) << bench::printable(name) << std::setw(10)
              << (active ? "active" : "inactive") << bench::printable(detail.substr(0, end))
              << "\n";
    if (end < detail.size()) std::cout << bench::excerpt(detail.substr(end + 1));
  }
}

void run_info(const InfoOptions& options) {
  std::vector<Part> parts = probe_devices();
  std::ranges::move(probe_python(choose_python(options.python)), std::back_inserter(parts));
  if (!options.json) return print(parts);
  const Json summary{
      {"version", dataset::kFormatVersion}, {"dropforge", DROPFORGE_VERSION}, {"parts", parts}};
  std::cout << summary.dump(-1, ' ', false, Json::error_handler_t::replace) << "\n";
}

}  // namespace

void add_info_command(CLI::App& app) {
  const auto options = std::make_shared<InfoOptions>();
  CLI::App& command =
      *app.add_subcommand("info", "Say which devices and plugins are active, and why any is not");
  command.add_option("--python", options->python, "The Python that has the dropforge package");
  command.add_flag("--json", options->json, "Print one JSON object");
  command.callback([options] { run_info(*options); });
}

}  // namespace dropforge::cli
