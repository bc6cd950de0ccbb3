// A worker's side of the protocol.
#include <fcntl.h>
#include <sys/prctl.h>

#include <csignal>
#include <optional>
#include <string>

#include "bench/worker/callee.h"
#include "bench/worker/mapping.h"
#include "bench/worker/survey.h"
#include "bench/worker/timer.h"
#include "dropforge/error.h"

namespace dropforge::bench {
namespace {

class Server {
 public:
  Server(Callee& callee, int memory) : callee_(callee), shared_(memory) {}

  Json answer(const Json& request) {
    try {
      return obey(request);
    } catch (const Failure& failure) {
      return refusal(request, failure.status, failure.what());
    } catch (const std::exception& error) {
      return refusal(request, Status::kRuntimeError, error.what());
    }
  }

 private:
  Json obey(const Json& request) {
    if (request.at("do") == "open") {
      const int index = request.at("device");
      processor_ = request.value("webgpu", false) ? open_webgpu()
                   : index < 0                    ? open_cpu()
                                                  : open_cuda(index);
      return Json::object();
    }
    if (request.at("do") == "load") {
      const Json& solution = request.at("solution");
      timer_.emplace(*processor_, callee_, solution.value("prepares", false));
      return {{"libs", callee_.load(solution, *processor_)}};
    }
    if (request.at("do") == "consult") {
      return {{"value", callee_.consult(request.at("method"), request.at("argument"))}};
    }
    if (request.at("do") == "survey") return survey(*processor_, callee_);
    const Json& problem = request.at("problem");
    std::byte* const block = shared_.reserve(problem.at("bytes"));
    if (request.at("do") == "run") {
      timer_->run(problem, block);
      return Json::object();
    }
    const Timing timing =
        timer_->time(problem, block, {request.at("warmup_runs"), request.at("iterations")});
    return {{"us", timing.us}, {"note", timing.note}};
  }

  Json refusal(const Json& request, Status status, const std::string& log) {
    return {{"status", status}, {"log", log}, {"fatal", !can_go_on(request)}};
  }

  /// Not after a fault on the card, which fails every later call, nor with a capture left open.
  bool can_go_on(const Json& request) {
    if (request.at("do") != "run") return false;
    try {
      processor_->wait();
      return true;
    } catch (const DeviceError&) {
      return false;
    }
  }

  Callee& callee_;
  Mapping shared_;
  std::unique_ptr<Processor> processor_;
  std::optional<Timer> timer_;
};

}  // namespace

int serve(Callee& callee, int socket, int memory) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // A solution that hangs must not outlive the judge.
  for (const int descriptor : {socket, memory}) fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  Server server(callee, memory);
  for (std::string line; receive_some(socket, line);) {
    if (!line.ends_with('\n')) continue;
    if (!send_message(socket, server.answer(Json::parse(line)))) return 1;
    line.clear();
  }
  return 0;
}

}  // namespace dropforge::bench
