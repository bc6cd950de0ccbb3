#include "attention/sparse/writers.h"

#include "attention/sparse/items.h"
#include "attention/sparse/operands.h"
#include "dropforge/sparse.h"

namespace dropforge::sparse {

void append(const Tensor& x, const Tensor& slots, const Tensor& cache, Stream stream) {
  const Checker check = checker_for("sparse.append", "x", x);
  check.rank("x", x, 2);
  check.dtype("cache", cache, DType::kUInt8);
  Append work{.cache = check_cache(check, "cache", cache)};
  check.writable("cache", cache);
  work.x = check_matrix(check, "x", x, x.shape[0], work.cache.width());
  work.slots = check_integers(check, "slots", slots, {}, {x.shape[0]});
  work.rows = work.x.rows;
  work.columns =
      ceil_div(work.cache.width(), Append::kRun * Append::kMostItems) * Append::kMostItems;
  run_items(work, x.device, stream);
}

void pool(const Tensor& cache, const Tensor& slots, const Tensor& out, Stream stream) {
  const Checker check = checker_for("sparse.pool", "cache", cache);
  Pool work{.cache = check_cache(check, "cache", cache)};
  check.rank("slots", slots, 2);
  work.slots = check_integers(check, "slots", slots, shape_of(slots), {});
  work.out = attention::check_heads(check, "out", out, 3);
  check.shape("out", out, {}, {slots.shape[0], work.cache.heads.heads, work.cache.width()});
  check.writable("out", out);
  check.range("out", out.shape[1] * out.shape[2], 0, kMostIndices, " values for a group");
  work.rows = work.out.rows;
  work.wide = Piece::suits(work.cache.heads) && attention::have_wide_runs(work.out);
  work.columns = work.out.heads * work.out.width / (work.wide ? Piece::kColumns : 1);
  work.members = slots.shape[1];
  run_items(work, cache.device, stream);
}

}  // namespace dropforge::sparse
