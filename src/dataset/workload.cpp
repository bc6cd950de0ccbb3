#include "dataset/workload.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <limits>
#include <utility>

#include "dataset/element.h"
#include "dataset/value.h"

namespace dropforge::dataset {
namespace {

namespace fs = std::filesystem;

Offsets parse_offsets(const Field& lengths, const TensorSpec& spec) {
  if (spec.dtype != "int32" && spec.dtype != "int64") {
    lengths.fail("offsets need int32 or int64, got " + spec.dtype);
  }
  Offsets offsets{{0}};
  for (const Field& length : lengths.elements()) {
    if (length.count() > std::numeric_limits<std::int32_t>::max() - offsets.values.back()) {
      lengths.fail("the sum must be below 2^31");
    }
    offsets.values.push_back(offsets.values.back() + length.count());
  }
  if (spec.shape != Shape{std::ssize(offsets.values)}) {
    lengths.fail("gives " + std::to_string(offsets.values.size()) +
                 " offsets, but the axes give the shape " + Json(spec.shape).dump());
  }
  return offsets;
}

Offsets parse_lengths(const Field& lengths, const TensorSpec& spec) {
  if (spec.dtype != "int32" && spec.dtype != "int64") {
    lengths.fail("lengths need int32 or int64, got " + spec.dtype);
  }
  std::vector<std::int64_t> values;
  for (const Field& length : lengths.elements()) {
    if (length.count() > std::numeric_limits<std::int32_t>::max())
      length.expected("less than 2^31");
    values.push_back(length.count());
  }
  if (spec.shape != Shape{std::ssize(values)}) {
    lengths.fail("gives " + std::to_string(values.size()) +
                 " lengths, but the axes give the shape " + Json(spec.shape).dump());
  }
  return {std::move(values)};
}

/// Run i is so many rows of i, and then -1 up to a multiple of the alignment.
Offsets parse_runs(const Field& recipe, const TensorSpec& spec) {
  constexpr std::int64_t kMaxRows = 1 << 22;
  const Field lengths = recipe["lengths"];
  if (spec.dtype != "int32" && spec.dtype != "int64") {
    lengths.fail("runs need int32 or int64, got " + spec.dtype);
  }
  const std::int64_t alignment = recipe["alignment"].count();
  if (alignment == 0 || alignment > kMaxRows) recipe["alignment"].expected("1 to 2^22");
  std::vector<std::int64_t> rows;
  std::int64_t run = 0;
  for (const Field& length : lengths.elements()) {
    if (length.count() > kMaxRows - std::ssize(rows)) lengths.fail("gives more than 2^22 rows");
    rows.insert(rows.end(), length.count(), run++);
    rows.resize((rows.size() + alignment - 1) / alignment * alignment, -1);
  }
  if (spec.shape != Shape{std::ssize(rows)}) {
    lengths.fail("gives " + std::to_string(rows.size()) + " rows, but the axes give the shape " +
                 Json(spec.shape).dump());
  }
  return {std::move(rows)};
}

double parse_scalar(const Field& value, const Element& element) {
  if (value.json().is_boolean()) return static_cast<double>(value.boolean());
  const double number = value.number();
  if (element.is_integer()) {
    if (std::abs(number) >= 0x1p53) value.expected("an integer within the limit of 2^53");
    const bool is_signed = element.kind == Element::Kind::kSigned;
    const double end = std::ldexp(1, 8 * element.bytes - (is_signed ? 1 : 0));
    if (number != std::trunc(number) || number < (is_signed ? -end : 0) || number >= end) {
      value.expected("an integer that fits " + std::string(element.name));
    }
  }
  if (element.kind == Element::Kind::kBool && number != 0 && number != 1) {
    value.expected("true or false");
  }
  return number;
}

Tolerance parse_tolerance(const Field& field) {
  const auto bound = [&](const std::string& key) -> std::optional<double> {
    const auto value = field.find(key);
    if (!value) return std::nullopt;
    if (value->number() < 0) value->expected("a number that is not negative");
    return value->number();
  };
  Tolerance tolerance;
  tolerance.atol = bound("max_atol").value_or(tolerance.atol);
  tolerance.rtol = bound("max_rtol").value_or(tolerance.rtol);
  tolerance.max_error = bound("max_error_cap");
  if (const auto ratio = bound("required_matched_ratio")) {
    if (*ratio > 1) field["required_matched_ratio"].expected("a number from 0 to 1");
    tolerance.required_matched_ratio = *ratio;
  }
  if (const auto allow = field.find("allow_negative_inf")) {
    tolerance.allow_negative_inf = allow->boolean();
  }
  return tolerance;
}

class Reader {
 public:
  Reader(const Field& body, const Definition& definition, Folder& folder, const fs::path& base,
         Findings& findings)
      : body_(body), definition_(definition), folder_(folder), base_(base), findings_(findings) {
    workload_.place = body.place();
    workload_.definition = definition.name;
    workload_.op_type = definition.op_type;
    workload_.text = body.json().dump();
  }

  Workload read() && {
    findings_.attempt([&] { workload_.uuid = body_["uuid"].string(); });
    findings_.attempt([&] { read_rules(); });
    if (findings_.attempt([&] { read_axes(body_["axes"]); }) &&
        findings_.attempt([&] { derive_axes(); })) {
      findings_.attempt([&] { read_inputs(body_["inputs"]); });
      findings_.attempt([&] { read_outputs(); });
    }
    findings_.attempt([&] { read_extension(); });
    return std::move(workload_);
  }

 private:
  void read_rules() {
    if (const auto tolerance = body_.find("tolerance")) {
      workload_.tolerance = parse_tolerance(*tolerance);
    } else if (definition_.dialect != Dialect::kFlashInfer) {
      workload_.tolerance.emplace();
    }
    if (const auto mode = body_.find("eval_mode")) {
      workload_.mode =
          static_cast<Workload::Mode>(mode->one_of({"full", "correctness_only", "benchmark_only"}));
    }
    if (const auto weight = body_.find("weight"); weight && weight->number() <= 0) {
      weight->expected("a number above 0");
    }
  }

  void read_extension() {
    const auto extension = extension_of(body_);
    if (!extension) return;
    if (const auto seed = extension->find("seed")) {
      workload_.seed = static_cast<std::uint64_t>(seed->count());
    }
    if (const auto tags = extension->find("tags")) {
      for (const Field& tag : tags->elements()) workload_.tags.insert(tag.string());
    }
    if (const auto provenance = extension->find("provenance")) {
      const Field origin = provenance->json().is_object() ? (*provenance)["model"] : *provenance;
      workload_.provenance = origin.string();
    }
  }

  void read_axes(const Field& given) {
    for (const auto& [name, field] : given.members()) {
      if (!definition_.axes.contains(name)) {
        findings_.error(field.problem("is not an axis of " + definition_.name));
      }
    }
    for (const auto& entry : definition_.axes) {
      const std::string& name = entry.first;
      const Axis& axis = entry.second;
      if (axis.expression) continue;
      findings_.attempt([&] {
        if (axis.value) return fix_axis(name, *axis.value);
        workload_.axes[name] = given[name].count();
      });
    }
  }

  /// A workload may repeat an axis that the definition fixes, but not contradict it.
  void fix_axis(const std::string& name, std::int64_t value) {
    workload_.axes[name] = value;
    if (const auto given = body_["axes"].find(name); given && given->count() != value) {
      given->expected("the definition's " + std::to_string(value));
    }
  }

  void derive_axes() {
    for (const std::string& name : definition_.derived) {
      const Expression& expression = *definition_.axes.at(name).expression;
      fix_axis(name, evaluate(expression, "the axis " + name, /*least=*/0));
    }
  }

  [[nodiscard]] std::int64_t evaluate(const Expression& expression, const std::string& what,
                                      std::int64_t least) const {
    const auto fail = [&](const std::string& problem) {
      return body_["axes"].problem(what + ", " + expression.text() + ": " + problem);
    };
    try {
      Value value =
          expression.evaluate([&](const std::string& name) { return workload_.axes.at(name); });
      if (const auto* real = std::get_if<double>(&value)) value = from_real(*real);  // as from `/`
      const auto* integer = std::get_if<std::int64_t>(&value);
      if (integer == nullptr || *integer < least) throw fail("cannot be " + describe(value));
      return *integer;
    } catch (const ExpressionError& error) {
      throw fail(error.what());
    }
  }

  [[nodiscard]] TensorSpec spec_of(const Argument& argument) const {
    TensorSpec spec{
        .dtype = argument.dtype, .source = argument.random, .constant = argument.constant};
    for (const std::string& extent : argument.shape.value_or(std::vector<std::string>())) {
      const auto axis = workload_.axes.find(extent);
      spec.shape.push_back(axis == workload_.axes.end() ? std::stoll(extent) : axis->second);
    }
    for (const Expression& stride : argument.strides) {
      spec.strides.push_back(evaluate(stride, "a stride of " + argument.name, /*least=*/0));
    }
    if (const auto& range = argument.range) {
      const std::string what = "the range of " + argument.name;
      const auto low = evaluate(range->low, what, std::numeric_limits<std::int32_t>::min());
      spec.range = {low, evaluate(range->high, what, low), range->distinct};
    }
    return spec;
  }

  void read_inputs(const Field& inputs) {
    for (const auto& [name, input] : inputs.members()) {
      if (std::ranges::count(definition_.inputs, name, &Argument::name) == 0) {
        findings_.error(input.problem("is not an input of " + definition_.name));
      }
    }
    for (const Argument& argument : definition_.inputs) {
      findings_.attempt([&] {
        if (const auto input = inputs.find(argument.name)) return read_input(*input, argument);
        if (argument.optional) return;
        if (!argument.shape) inputs.fail("the scalar " + argument.name + " is missing");
        findings_.warn(inputs.problem(argument.name + " is missing, so it is drawn at random"));
        workload_.tensors[argument.name] = spec_of(argument);
      });
    }
  }

  void read_input(const Field& input, const Argument& argument) {
    enum : std::size_t { kRandom, kSafetensors, kCustom, kScalar, kString, kNull };
    const std::size_t type =
        input["type"].one_of({"random", "safetensors", "custom", "scalar", "string", "null"});
    if (definition_.in_trace_format() && (type == kCustom || type >= kString)) {
      findings_.warn(input["type"].problem("is a type that FlashInfer-Bench refuses"));
    }
    if (type == kNull) return;
    const auto recipe = type == kRandom ? input.find("dropforge") : std::nullopt;
    const std::string fill = recipe ? (*recipe)["fill"].string() : "";
    if (type == kScalar || type == kString || fill == "string") {
      if (argument.shape && !argument.shape->empty()) input["type"].fail("cannot give a tensor");
      if (type != kScalar) {
        workload_.strings[argument.name] = recipe.value_or(input)["value"].text();
      } else {
        workload_.scalars[argument.name] =
            parse_scalar(input["value"], *find_element(argument.dtype));
      }
      return;
    }
    TensorSpec spec = spec_of(argument);
    if (type == kCustom || fill == "custom") {
      if (definition_.custom_inputs.empty()) input.fail("needs a custom_inputs_entrypoint");
      if (argument.constant) input.fail("is constant, so it cannot be made anew for each trial");
      spec.source = Custom{};
    } else if (type == kSafetensors) {
      read_stored(input, spec);
    } else if (!argument.shape) {
      input["type"].expected("scalar, since the definition gives no shape");
    } else if (fill == "offsets") {
      spec.source = parse_offsets((*recipe)["lengths"], spec);
    } else if (fill == "lengths") {
      spec.source = parse_lengths((*recipe)["lengths"], spec);
    } else if (fill == "runs") {
      spec.source = parse_runs(*recipe, spec);
    } else if (recipe) {
      spec.source = parse_random(*recipe, spec.dtype);
    }
    workload_.tensors[argument.name] = std::move(spec);
  }

  void read_stored(const Field& input, TensorSpec& spec) {
    const auto list = input.find("shards");
    if (!list) {
      spec.source = locator(input);
      return;
    }
    Shards shards;
    for (const Field& shard : list->elements()) shards.parts.push_back(locator(shard));
    if (shards.parts.empty()) list->expected("at least one shard");
    spec.source = std::move(shards);
  }

  Stored locator(const Field& field) {
    const std::string path = field["path"].string();
    Stored stored{base_ / (path.starts_with("./") ? path.substr(2) : path),
                  field["tensor_key"].string()};
    const bool relative = !path.starts_with('/') && path.find('\0') == std::string::npos;
    if (relative && definition_.dialect == Dialect::kSolExecBench && !definition_.imported) {
      search_root(path, stored.file);
    }
    if (!relative || !folder_.holds(stored.file)) {
      field["path"].expected("a path inside the dataset, links followed");
    }
    return stored;
  }

  /// SOL-ExecBench's paths start at its checkout, and it tries them with fewer and fewer folders.
  void search_root(const std::string& path, fs::path& file) const {
    std::error_code absent;
    if (path.size() > PATH_MAX || fs::exists(file, absent)) return;
    for (std::size_t slash = 0, start = 0; slash != std::string::npos; start = slash + 1) {
      const fs::path shorter = folder_.root() / path.substr(start);
      if (fs::is_regular_file(shorter, absent)) {
        file = shorter;
        return;
      }
      slash = path.find('/', start);
    }
  }

  void read_outputs() {
    for (const Argument& argument : definition_.outputs) {
      TensorSpec spec = spec_of(argument);
      spec.source = Output{};
      // With its optional input left out, an output has memory of its own.
      if (workload_.tensors.contains(argument.in_place)) spec.in_place = argument.in_place;
      workload_.tensors[argument.name] = std::move(spec);
    }
  }

  const Field& body_;
  const Definition& definition_;
  Folder& folder_;
  const fs::path& base_;
  Findings& findings_;
  Workload workload_;
};

}  // namespace

std::span<const Stored> TensorSpec::stored() const {
  if (const auto* one = std::get_if<Stored>(&source)) return {one, 1};
  if (const auto* shards = std::get_if<Shards>(&source)) return shards->parts;
  return {};
}

std::set<fs::path> Workload::files() const {
  std::set<fs::path> files;
  for (const auto& entry : tensors) {
    for (const Stored& stored : entry.second.stored()) files.insert(stored.file);
  }
  return files;
}

const TensorSpec& Workload::tensor(const std::string& name) const {
  const auto found = tensors.find(name);
  if (found == tensors.end()) throw FileError(place, "", definition + " has no tensor " + name);
  return found->second;
}

double Workload::scalar(const std::string& name) const {
  const auto found = scalars.find(name);
  if (found == scalars.end()) throw FileError(place, "", definition + " has no scalar " + name);
  return found->second;
}

Workload parse_workload(const Field& body, const Definition& definition, Folder& folder,
                        const fs::path& base, Findings& findings) {
  if (!body.json().is_object()) body.expected("an object");
  return Reader(body, definition, folder, base, findings).read();
}

}  // namespace dropforge::dataset
