// One call of attention with its inputs, and the judgement of what it wrote. Every byte that the
// call has no business reading is NaN. Nothing here comes from src/attention.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <ostream>
#include <vector>

#include "dropforge/attention.h"
#include "support/array.h"
#include "support/random.h"

namespace dropforge::test {

enum class Cache : std::uint8_t { kBatched, kRagged, kPageTable, kPageLists };
enum class Latent : std::uint8_t { kNone, kJoined, kApart };

constexpr Cache kAllCaches[] = {Cache::kBatched, Cache::kRagged, Cache::kPageTable,
                                Cache::kPageLists};
constexpr attention::Window kCausal{-1, 0};

struct Lengths {
  int queries;
  int keys;
};

struct AttentionSpec {
  std::vector<Lengths> requests{{3, 70}};
  int heads = 4;
  int kv_heads = 2;
  int width = 128;  ///< of keys, with a latent's rotary columns
  int value_width = 128;
  Latent latent = Latent::kNone;
  DType dtype = DType::kBFloat16;
  bool fp8 = false;  ///< which comes with scales

  Cache cache = Cache::kBatched;
  bool ragged_queries = false;
  int page = 16;
  bool heads_first = false;
  int gap = 8;  ///< elements after each head. Others than multiples of 8 spoil the alignment.
  DType indices = DType::kInt32;

  attention::Window window;
  float softcap = 0;
  bool sinks = false;
  float sharpness = 1;  ///< the scores' standard deviation
  attention::LseForm lse_form;
  int max_sms = 0;
  std::uint64_t seed = 1;

  /// DeepSeek's, for this many heads.
  AttentionSpec& mla(int count, Latent form = Latent::kJoined);
};

std::ostream& operator<<(std::ostream& stream, const AttentionSpec& spec);

class AttentionScene {
 public:
  AttentionScene(Target target, const AttentionSpec& spec);

  /// Draws new values and pages for these lengths, which fit the room of the first ones.
  void assign(const std::vector<Lengths>& requests);

  attention::Args& args() { return args_; }
  /// Aligned to 16 bytes and no more, which is all that a caller promises.
  [[nodiscard]] Workspace workspace() const;
  [[nodiscard]] const std::deque<Array>& integers() const { return integers_; }

  /// Poisons the outputs, calls, and reads everything back.
  AttentionScene& run();
  AttentionScene& run(const std::function<void()>& call);

  /// Whether each row and its LSE are close to the fp64 ones, and nothing else was written.
  [[nodiscard]] testing::AssertionResult is_close() const;
  /// Whether nothing but rows of the outputs, whichever, was written.
  [[nodiscard]] testing::AssertionResult wrote_only_rows() const;
  [[nodiscard]] testing::AssertionResult is_untouched() const;
  [[nodiscard]] std::vector<std::byte> result_bytes() const;

 private:
  using Index = Array::Index;
  using Values = std::vector<float>;

  struct Expected {
    std::vector<double> out;
    double lse;
  };

  Array add(DType dtype, const Index& shape, bool heads_first = false);
  Tensor add_integers(std::int64_t size);
  void describe_keys();
  void fill_keys(const std::vector<std::vector<std::int64_t>>& pages);
  void draw(const Array& array, Index at, float size, Values& record);
  [[nodiscard]] Index query_at(int request, int token, int head) const;
  [[nodiscard]] Expected expect(int request, int token, int head) const;
  void accept(Index row) const;
  [[nodiscard]] testing::AssertionResult is_unchanged() const;

  Target target_;
  AttentionSpec spec_;
  Random random_;
  int batch_, q_room_ = 0, k_room_ = 0, most_pages_ = 0;
  std::vector<std::shared_ptr<Memory>> memories_;
  Array q_, k_, v_, out_, lse_, sinks_, k_scales_, v_scales_;
  std::deque<Array> integers_;
  std::shared_ptr<Memory> workspace_;
  attention::Args args_;
  std::vector<int> q_starts_;
  std::vector<Values> queries_, keys_, values_;  ///< by request: [token, head, column]
};

#define DROPFORGE_ON_ATTENTION_TARGETS(suite)                                                      \
  INSTANTIATE_TEST_SUITE_P(, suite,                                                                \
                           testing::Values(Target::kCpu, Target::kCudaGeneral, Target::kCudaAuto), \
                           testing::PrintToStringParamName())

}  // namespace dropforge::test
