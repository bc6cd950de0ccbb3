#include "bench/report.h"

#include <algorithm>
#include <iomanip>
#include <sstream>
#include <utility>

namespace dropforge::bench {
namespace {

constexpr int kColumn = 12;
constexpr std::size_t kMaxNameWidth = 60;
constexpr int kExcerptLines = 8;

std::size_t widen(std::size_t width, const std::string& name) {
  return std::min(std::max({width, name.size(), sizeof("workload") - 1}), kMaxNameWidth);
}

std::string remark(const Result& result) {
  if (result.too_slow()) {
    std::ostringstream text;
    text << "a speed-up of " << *result.task->settings.min_speedup << " is required"
         << (result.speedup ? "" : ", but no baseline passed");
    return text.str();
  }
  if (result.error) return result.log;
  return Json(result.status).get<std::string>() + ": " + result.log;
}

}  // namespace

Table::Table(const Plan& plan, const Ceilings& ceilings) : ceilings_(ceilings) {
  bool alone = true;
  for (const Task& task : plan.tasks) {
    for (const Job& job : task.jobs) workload_width_ = widen(workload_width_, job.workload->uuid);
    for (const Entrant& entrant : task.entrants) {
      solution_width_ = widen(solution_width_, entrant.name);
      alone &= entrant.backend.has_value();
    }
  }
  if (alone) solution_width_ = 0;
}

std::string Table::header() const {
  std::ostringstream row;
  row << std::left << std::setw(workload_width_) << "workload";
  if (solution_width_ != 0) row << "  " << std::setw(solution_width_) << "solution";
  row << "  check" << std::right;
  for (const char* title : {"error", "time (us)", "floor (us)", "time/floor"}) {
    row << std::setw(kColumn) << title;
  }
  if (solution_width_ != 0) row << std::setw(kColumn) << "speed-up";
  return row.str() + "\n";
}

std::string Table::row(const Result& result) const {
  std::ostringstream row;
  row << std::left << std::setw(workload_width_) << printable(result.job->workload->uuid);
  if (solution_width_ != 0) {
    row << "  " << std::setw(solution_width_) << printable(result.entrant->name);
  }
  row << (result.too_slow() ? "  SLOW " : result.passed() ? "  pass " : "  FAIL ");
  row << std::right << std::fixed << std::setprecision(2);
  if (result.error) row << std::setw(kColumn) << scientific(*result.error);
  if (result.passed()) {
    const double floor_us = ceilings_.floor_us(result.job->cost);
    for (const double value : {result.us, floor_us, result.us / floor_us}) {
      row << std::setw(kColumn) << value;
    }
  }
  if (const auto& speedup = result.speedup) {
    row << std::setw(kColumn) << speedup->factor << " over " << printable(speedup->over);
  }
  return row.str() + "\n" + excerpt(remark(result));
}

std::string paragraph(const Explanation& explanation) {
  constexpr std::size_t kWidth = 96;
  std::istringstream words(
      printable("Limit: " + std::string(explanation.limit.name) + ". " + explanation.reason));
  std::string text;
  std::string line;
  for (std::string word; words >> word;) {
    if (line.size() + word.size() >= kWidth) text += "   " + std::exchange(line, "") + "\n";
    line += " " + word;
  }
  return text + "   " + line + "\n    Read: dropforge wiki page " + explanation.limit.page + "\n";
}

std::string excerpt(const std::string& log) {
  std::istringstream lines(log);
  std::string text;
  int count = 0;
  for (std::string line; std::getline(lines, line);) {
    if (++count > kExcerptLines) return text + "    ...\n";
    text += "    " + printable(line) + "\n";
  }
  return text;
}

std::string printable(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char byte) { return byte < ' ' || byte == 0x7F; }, '?');
  // U+0080 to U+009F are controls too.
  for (std::size_t i = 0; i + 1 < text.size(); ++i) {
    if (text[i] == '\xC2' && (text[i + 1] & 0xE0) == 0x80) text[i] = text[i + 1] = '?';
  }
  return text;
}

}  // namespace dropforge::bench
