#include "layer/scene.h"

#include <algorithm>
#include <climits>
#include <numeric>

namespace dropforge::test::layer {
namespace {

constexpr int kCheckpoints = 2;

/// Splits the first axis in two.
Tensor unflatten(Tensor t, std::int64_t outer, std::int64_t inner) {
  std::shift_right(t.shape.begin(), t.shape.end(), 1);
  std::shift_right(t.strides.begin(), t.strides.end(), 1);
  t.shape[0] = outer;
  t.shape[1] = inner;
  t.strides[0] = inner * t.strides[1];
  ++t.rank;
  return t;
}

DType any_dtype(Random& random) {
  return random.pick({DType::kBFloat16, DType::kFloat16, DType::kFloat32});
}

void choose_batch(Spec& spec, Random& random) {
  spec.mode = random.one_in(2) ? Mode::kPlain : static_cast<Mode>(random.between(1, 5));
  spec.packed = !random.one_in(3);
  spec.lengths.resize(random.between(1, 6));
  for (int& length : spec.lengths) {
    length = spec.verifies() ? random.between(0, 7) : random.pick({0, 1, 1, 2, 3, 4, 9, 20, 67});
  }
  if (!spec.packed) {
    const bool decodes = spec.mode == Mode::kPlain && random.one_in(2);
    std::ranges::fill(spec.lengths, decodes ? 1 : spec.lengths.front());
    return;
  }
  spec.spare_rows = random.pick({0, 0, 3});
  if (spec.verifies() || random.one_in(2)) return;
  spec.decodes = random.between(1, std::ssize(spec.lengths));
  std::fill_n(spec.lengths.begin(), spec.decodes, 1);
}

}  // namespace

Spec random_spec(std::uint64_t seed, bool tuned) {
  Random random(seed);
  Spec spec{.seed = seed};
  choose_batch(spec, random);
  spec.key_heads = random.between(1, 2);
  spec.value_heads = spec.key_heads * random.between(1, 4 / spec.key_heads);
  spec.dtype = tuned ? random.pick({DType::kBFloat16, DType::kFloat16}) : any_dtype(random);
  spec.slack = tuned ? random.pick({0, 8}) : random.between(0, 3);
  if (!tuned) {
    spec.key_size = random.pick({16, 33, 96});
    spec.value_size = random.pick({17, 32, 192});
    spec.width = random.between(1, 8);
  }
  spec.weight_dtype = any_dtype(random);
  spec.history_dtype = any_dtype(random);
  if (random.one_in(2)) spec.weight_dtype = spec.history_dtype = spec.dtype;
  spec.state_dtype = any_dtype(random);
  spec.index_dtype = random.pick({DType::kInt32, DType::kInt64});
  spec.channels_last = random.one_in(2);
  spec.values_last = random.one_in(2);
  spec.bias = random.one_in(2);
  spec.activation = random.pick({Activation::kSilu, Activation::kSilu, Activation::kNone});
  spec.norm = !random.one_in(3);
  spec.norm_activation = random.pick({Activation::kSilu, Activation::kSigmoid});
  spec.per_key = random.one_in(6);
  spec.indexed = spec.mode == Mode::kAccepted || !random.one_in(4);
  spec.null_slot = spec.indexed && random.one_in(2) ? 0 : -1;
  spec.nonsense = random.one_in(2);
  if (spec.mode == Mode::kAccepted) return spec;
  spec.flags = random.one_in(2);
  spec.update_state = !random.one_in(spec.verifies() ? 2 : 8);
  spec.moves = spec.update_state && random.one_in(4);
  return spec;
}

std::optional<Tensor> Table::on_device() const {
  const std::optional<Tensor> flat = array.on_device();
  if (!flat || columns == 0) return flat;
  return unflatten(*flat, flat->shape[0] / columns, columns);
}

Scene::Scene(const Spec& described, Target target)
    : spec(described),
      device(device_of(target)),
      backend(backend_of(target)),
      sequences(static_cast<int>(spec.lengths.size())),
      longest(std::max(1, std::ranges::max(spec.lengths))),
      random_(spec.seed, 1) {
  tokens = std::reduce(spec.lengths.begin(), spec.lengths.end());
  tokens += spec.spare_rows * (spec.decodes == 0 ? 2 : 1);
  make_tables();
  make_rows();
  make_pools();
}

/// `order` lists the axes from the slowest to the fastest, and the slowest has `slack`. With no
/// spread the values stay NaN.
Array Scene::make(DType dtype, const Integers& shape, const std::vector<int>& order, float spread,
                  int slack) {
  Integers strides(shape.size());
  std::int64_t stride = 1;
  for (int i = static_cast<int>(order.size()) - 1; i >= 0; --i) {
    strides[order[i]] = stride += i == 0 && order.size() > 1 ? slack : 0;
    stride *= std::max<std::int64_t>(shape[order[i]], 1);
  }
  Array array = Array::make(device, dtype, shape, strides, slack);
  const std::int64_t elements = array.memory->bytes() / dtype_size(dtype);
  for (std::int64_t i = 0; i < elements && spread > 0; ++i) {
    store_float(array.memory->host(), dtype, i, spread * random_.normal());
  }
  return array;
}

void Scene::make_rows() {
  const int channels = spec.channels();
  const int heads = spec.value_heads;
  const int length = spec.lengths.front();
  const auto make_tokens = [&](float spread) {
    if (!spec.tokens_last) return make(spec.dtype, {tokens, channels}, {0, 1}, spread, spec.slack);
    if (spec.packed) return make(spec.dtype, {tokens, channels}, {1, 0}, spread, spec.slack);
    return make(spec.dtype, {sequences, length, channels}, {0, 2, 1}, spread, spec.slack);
  };
  x = make_tokens(1.0F);
  convolved = spec.in_place ? x : make_tokens(0.0F);
  weight = make(spec.weight_dtype, {channels, spec.width}, {0, 1}, 0.5F, spec.slack % 8);
  if (spec.bias) bias = make(spec.history_dtype, {channels}, {0}, 0.5F, spec.slack);

  g = spec.per_key ? make(spec.dtype, {tokens, heads, spec.key_size}, {0, 1, 2}, 1.0F, spec.slack)
                   : make(spec.dtype, {tokens, heads}, {0, 1}, 1.0F, spec.slack);
  beta = make(spec.dtype, {tokens, heads}, {0, 1}, 1.0F, spec.slack);
  a_log = make(DType::kFloat32, {heads}, {0}, 1.0F, 0);
  for (int head = 0; head < heads; ++head) a_log.set({head}, -random_.uniform(0.0F, 4.0F));
  dt_bias = make(spec.weight_dtype, {heads}, {0}, 0.5F, 0);
  out = make(spec.dtype, {tokens, heads, spec.value_size}, {0, 1, 2}, 0.0F, spec.slack);
  z = make(spec.dtype, {tokens, heads, spec.value_size}, {0, 1, 2}, 1.0F, spec.slack);
  norm_weight = make(spec.weight_dtype, {spec.value_size}, {0}, 1.0F, spec.slack);
  for (int i = 0; i < spec.value_size; ++i) norm_weight.set({i}, random_.uniform(0.5F, 1.5F));
}

void Scene::make_pools() {
  const int channels = spec.channels();
  const int history = spec.width - 1;
  const auto make_histories = [&](int columns) {
    const auto order = spec.channels_last ? std::vector{0, 2, 1} : std::vector{0, 1, 2};
    return make(spec.history_dtype, {slots, channels, columns}, order, 1.0F, spec.slack);
  };
  const auto make_states = [&](int count) {
    const auto order = spec.values_last ? std::vector{0, 1, 3, 2} : std::vector{0, 1, 2, 3};
    return make(spec.state_dtype, {count, spec.value_heads, spec.value_size, spec.key_size}, order,
                0.1F, spec.slack);
  };
  histories =
      make_histories(history + (spec.mode == Mode::kAccepted ? longest - 1 : spec.slack % 2));
  states = make_states(slots);
  if (spec.mode == Mode::kOwnCheckpoints) {
    saved_histories = make_histories(history);
    saved_states = make_states(slots);
  } else if (spec.mode == Mode::kTree) {
    windows =
        make(spec.history_dtype, {sequences, longest, channels, history}, {0, 1, 2, 3}, 1.0F, 0);
  } else if (spec.mode == Mode::kWindows) {
    const int columns = longest + history;
    windows =
        make(spec.history_dtype, {sequences, channels, columns}, {0, 1, 2}, 1.0F, 0)
            .view({sequences, longest, channels, history}, {channels * columns, 1, columns, 1}, 0);
  }
  if (windows) draft_states = make_states(sequences * longest);
}

Table Scene::make_table(Integers values, int columns, const Integers& nonsense) {
  const bool wide = spec.index_dtype == DType::kInt64;
  for (std::int64_t& value : values) {
    if (!spec.nonsense || nonsense.empty() || !random_.one_in(5)) continue;
    // The low word of a wide one looks right.
    const std::int64_t huge = wide ? value + (std::int64_t{1} << 32) : INT_MAX;
    value = random_.one_in(2) ? nonsense[random_.bits() % nonsense.size()]
                              : random_.pick<std::int64_t>({huge, wide ? INT64_MIN : INT_MIN});
  }
  const DType dtype = nonsense.empty() ? DType::kBool : spec.index_dtype;
  Table table{Array::make(device, dtype, {std::ssize(values)}, {1 + spec.slack % 2}), columns,
              values};
  table.array.set_integers(values);
  return table;
}

void Scene::make_tables() {
  const bool saves = spec.mode == Mode::kCheckpoints || spec.mode == Mode::kOwnCheckpoints;
  const int each = spec.mode == Mode::kAccepted ? longest : 1 + spec.moves + saves * kCheckpoints;
  slots = sequences * each + 2;
  Integers unused(slots - (spec.indexed ? 1 : sequences));
  std::iota(unused.begin(), unused.end(), slots - std::ssize(unused));
  if (spec.null_slot != 0 && spec.indexed) unused.push_back(0);
  const auto take_slots = [&](int columns) {
    Integers taken;
    while (std::ssize(taken) < sequences * std::max(columns, 1)) {
      std::swap(unused[random_.bits() % unused.size()], unused.back());
      taken.push_back(unused.back());
      unused.pop_back();
    }
    return make_table(taken, columns, {-1, slots, spec.null_slot});
  };
  const auto for_each = [&](int columns, const Integers& nonsense, auto value) {
    Integers values;
    for (int n = 0; n < sequences; ++n) {
      for (int i = 0; i < std::max(columns, 1); ++i) values.push_back(value(n, i));
    }
    return make_table(values, columns, nonsense);
  };

  if (spec.packed) {
    Integers right{spec.decodes == 0 ? spec.spare_rows : 0};
    for (const int length : spec.lengths) right.push_back(right.back() + length);
    offsets = make_table(right, 0, {-1, 0, tokens + 1});
    std::copy_n(right.begin(), spec.decodes + 1, offsets.values.begin());
    offsets.array.set_integers(offsets.values);
  }
  if (spec.mode == Mode::kAccepted) {
    draft_slots = take_slots(longest);
    accepted =
        for_each(0, {0, -1, longest + 1}, [&](int, int) { return random_.between(1, longest); });
    return;
  }
  if (spec.indexed) indices = take_slots(0);
  if (spec.moves) final_indices = take_slots(0);
  if (spec.flags) flags = for_each(0, {}, [&](int, int) { return random_.between(0, 1); });
  if (saves) {
    checkpoint_slots = take_slots(kCheckpoints);
    positions = for_each(kCheckpoints, {-1, 0, longest + 1}, [&](int n, int i) {
      const int length = spec.lengths[n];
      return i == 0 ? random_.between(0, length / 2) : random_.between(length / 2, length);
    });
    std::fill_n(positions.values.begin(), spec.decodes * kCheckpoints, -1);
    positions.array.set_integers(positions.values);
  }
  if (spec.verifies())
    rows = for_each(0, {-1, sequences}, [&](int n, int) { return sequences - 1 - n; });
  if (spec.mode == Mode::kTree) {
    parents = for_each(longest, {-1, longest},
                       [&](int, int t) { return random_.between(0, std::max(t - 1, 0)); });
  }
}

Array::Index Scene::place(int token, int channel) const {
  if (x.rank == 2) return {token, channel};
  return {token / x.shape[1], token % x.shape[1], channel};
}

std::optional<Tensor> Scene::by_tokens(const Array& array) const {
  if (spec.packed || (spec.tokens_last && array.rank == 3)) return array.on_device();
  return unflatten(*array.on_device(), sequences, spec.lengths.front());
}

gdn::ConvArgs Scene::conv_args() const {
  gdn::ConvArgs args{.x = *by_tokens(x),
                     .out = *by_tokens(convolved),
                     .conv = {*weight.on_device(), histories.on_device(), bias.on_device(),
                              spec.activation, windows.on_device(), saved_histories.on_device()},
                     .offsets = offsets.on_device(),
                     .state_indices = indices.on_device(),
                     .has_initial_state = flags.on_device(),
                     .final_state_indices = final_indices.on_device(),
                     .update_state = spec.update_state,
                     .null_slot = spec.null_slot};
  if (positions) args.checkpoints = {*positions.on_device(), *checkpoint_slots.on_device()};
  if (spec.verifies()) {
    args.drafts = {
        .accepted = accepted.on_device(), .rows = rows.on_device(), .parents = parents.on_device()};
  }
  if (draft_slots) {
    args.state_indices = draft_slots.on_device();
    args.state_indices->rank = 1;  // Their first column.
  }
  return args;
}

gdn::LayerArgs Scene::layer_args() const {
  const gdn::ConvArgs alone = conv_args();
  gdn::LayerArgs args{.recurrence = {.qkv = alone.x,
                                     .out = *by_tokens(out),
                                     .g = by_tokens(g),
                                     .beta = by_tokens(beta),
                                     .a_log = a_log.on_device(),
                                     .dt_bias = dt_bias.on_device(),
                                     .offsets = alone.offsets,
                                     .state = states.on_device(),
                                     .state_indices = indices.on_device(),
                                     .has_initial_state = alone.has_initial_state,
                                     .final_state_indices = alone.final_state_indices,
                                     .decay_form = gdn::DecayForm::kRaw,
                                     .beta_form = gdn::BetaForm::kSigmoid,
                                     .l2_norm = true,
                                     .update_state = spec.update_state,
                                     .null_slot = spec.null_slot,
                                     .checkpoints = alone.checkpoints,
                                     .backend = backend},
                      .conv = alone.conv,
                      .decodes = spec.decodes,
                      .drafts = alone.drafts};
  if (spec.norm) args.norm = {*by_tokens(z), *norm_weight.on_device(), 1e-6F, spec.norm_activation};
  if (saved_states) args.recurrence.checkpoints->pool = saved_states.on_device();
  if (draft_slots) args.drafts->slots = draft_slots.on_device();
  if (draft_states) args.drafts->states = unflatten(*draft_states.on_device(), sequences, longest);
  return args;
}

std::vector<const Array*> Scene::arrays() const {
  std::vector<const Array*> all{
      &x, &convolved,   &weight, &bias,    &histories, &windows,      &saved_histories,
      &g, &beta,        &a_log,  &dt_bias, &states,    &draft_states, &saved_states,
      &z, &norm_weight, &out};
  for (const Table* table : {&offsets, &indices, &flags, &final_indices, &positions,
                             &checkpoint_slots, &draft_slots, &accepted, &rows, &parents}) {
    all.push_back(&table->array);
  }
  std::erase_if(all, [](const Array* array) { return !*array; });
  return all;
}

void Scene::upload() const {
  for (const Array* array : arrays()) array->memory->upload();
}

void Scene::download() const {
  for (const Array* array : arrays()) array->memory->download();
}

}  // namespace dropforge::test::layer
