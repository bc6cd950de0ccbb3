// The library's own operators, as a solution.
#include "bench/operator.h"
#include "bench/worker/callee.h"

namespace dropforge::bench {
namespace {

class LibraryCallee final : public Callee {
 public:
  Json load(const Json& solution, Processor& processor) override {
    backend_ = solution.at("backend");
    processor_ = &processor;
    return Json::object();
  }

  void bind(const Json& problem, const std::vector<std::byte*>& sets) override {
    op_ = find_operator(problem.at("definition").get<std::string>());
    problem_ = problem;
    sets_ = sets;
    calls_.clear();
    if (op_->load != nullptr) return;
    for (std::byte* set : sets) add(op_->bind(arguments_in(set), backend_));
  }

  /// Constant inputs last as long as the problem, so each set's are packed once.
  void prepare(int sets) override {
    while (std::ssize(calls_) < sets) {
      add(op_->load(arguments_in(sets_[calls_.size()]), backend_, *processor_));
    }
  }
  void poison() override {
    if (workspace_) processor_->poison(workspace_.get(), workspace_bytes_);
  }
  void call(int set) override {
    calls_[set].run({workspace_.get(), workspace_bytes_}, processor_->stream());
  }
  Graph capture(const std::function<void()>& work) override { return processor_->capture(work); }
  void collect(int /*set*/) override {}

 private:
  [[nodiscard]] Arguments arguments_in(std::byte* set) const {
    return {problem_, set, processor_->device()};
  }

  /// The calls share one workspace, as an engine's layers do.
  void add(Call call) {
    if (calls_.empty()) {
      workspace_bytes_ = call.workspace_bytes;
      workspace_.reset();
      if (workspace_bytes_ != 0) workspace_ = processor_->allocate(workspace_bytes_);
      poison();
    }
    calls_.push_back(std::move(call));
  }

  Backend backend_ = Backend::kAuto;
  Processor* processor_ = nullptr;
  const Operator* op_ = nullptr;
  Json problem_ = Json::object();
  std::vector<std::byte*> sets_;
  std::vector<Call> calls_;
  std::shared_ptr<std::byte> workspace_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace

int serve_library(int socket, int memory) {
  LibraryCallee callee;
  return serve(callee, socket, memory);
}

}  // namespace dropforge::bench
