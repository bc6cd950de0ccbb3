#include "bench/moe.h"

#include <map>
#include <string>
#include <vector>

#include "dropforge/error.h"
#include "moe/args.h"

namespace dropforge::bench {
namespace {

struct Request {
  std::optional<moe::RouteArgs> routing;
  Tensor ids;
  moe::Alignment alignment;

  std::map<std::string, Tensor*> outputs() {
    std::map<std::string, Tensor*> all{{"slots", &alignment.slots},
                                       {"block_experts", &alignment.block_experts},
                                       {"total", &alignment.total}};
    if (routing) all.insert({{"weights", &routing->weights}, {"ids", &routing->ids}});
    return all;
  }

  void run(Stream stream) const {
    routing ? moe::route(*routing, alignment, stream) : moe::align(ids, alignment, stream);
  }
};

Request request_of(const Arguments& x) {
  Request request{.ids = x.tensor("ids"),
                  .alignment = {.block_size = x.count("block_size"),
                                .slots = x.tensor("slots"),
                                .block_experts = x.tensor("block_experts"),
                                .total = x.tensor("total")}};
  if (!x.has("logits")) {
    request.alignment.experts = x.count("num_experts");
    return request;
  }
  request.routing = router_of(x, x.tensor("weights"), request.ids);
  request.alignment.experts = moe::validate_route(*request.routing).logits.columns;
  return request;
}

Cost cost(const Arguments& x) {
  Request request = request_of(x);
  moe::validate_align("moe.align", request.ids, request.alignment);
  const auto& routing = request.routing;
  double bytes =
      routing ? bytes_of(routing->logits) + bytes_of(routing->bias) : bytes_of(request.ids);
  for (const auto& [name, output] : request.outputs()) bytes += bytes_of(*output);
  return {.bytes = bytes};
}

Call bind(const Arguments& x, Backend /*unused*/) {
  return {0, [request = request_of(x)](Workspace, Stream stream) { request.run(stream); }};
}

/// All of each output, from the library's CPU path, in groups of 128 values or more.
Reference reference(const Arguments& x, std::uint64_t /*seed*/) {
  constexpr std::int64_t kGroupSize = 128;
  Request request = request_of(x);
  std::map<std::string, std::vector<std::byte>> results;
  for (const auto& [name, output] : request.outputs()) {
    results[name].resize(static_cast<std::size_t>(bytes_of(*output)));
    output->data = results[name].data();
    output->strides = {output->rank == 2 ? output->shape[1] : 1, 1};
  }
  request.run(nullptr);

  Reference reference;
  for (const auto& [name, bytes] : results) {
    const Codec& codec = *find_codec(name == "weights" ? "float32" : "int32");
    const std::int64_t count = std::ssize(bytes) / codec.bytes;
    std::vector<Group>& groups = reference.groups[name];
    for (std::int64_t first = 0; first < count; first += groups.back().row_size) {
      const std::int64_t size = count - first < 2 * kGroupSize ? count - first : kGroupSize;
      Group& group = groups.emplace_back(Group{first, 1, size, 0});
      for (std::int64_t i = 0; i < size; ++i) {
        group.values.push_back(codec.load(bytes.data(), first + i));
      }
    }
    reference.groups_checked = reference.groups_in_all += std::ssize(groups);
  }
  return reference;
}

bool no_tensor_cores(const Arguments& /*x*/, const Hardware* /*hardware*/, Backend /*backend*/) {
  return false;
}

constexpr Operator kMoe{.cost = cost,
                        .bind = bind,
                        .tensor_cores = no_tensor_cores,
                        .reference = reference,
                        .quick_limit = {.bytes = 1e6}};

}  // namespace

moe::RouteArgs router_of(const Arguments& x, const Tensor& weights, const Tensor& ids) {
  return {.logits = x.tensor("logits"),
          .weights = weights,
          .ids = ids,
          .score = static_cast<moe::Score>(x.count("score", 2)),
          .bias = x.find("bias"),
          .groups = x.count("groups"),
          .top_groups = x.count("top_groups"),
          .renormalize = x.scalar("renormalize") != 0,
          .scale = static_cast<float>(x.scalar("scale"))};
}

const Operator* find_moe(std::string_view definition) {
  return definition == "moe_route_align" || definition == "moe_align" ? &kMoe : nullptr;
}

}  // namespace dropforge::bench
