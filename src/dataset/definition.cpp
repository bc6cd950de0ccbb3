#include "dataset/definition.h"

#include <algorithm>
#include <set>
#include <utility>

#include "dataset/element.h"
#include "dataset/python.h"

namespace dropforge::dataset {
namespace {

bool is_size(const std::string& text) {
  constexpr std::size_t kMaxDigits = 18;
  return text.size() <= kMaxDigits && text.find_first_not_of("0123456789") == std::string::npos;
}

const Field& limited(const Field& collection) {
  if (collection.json().size() > kMaxEntries) {
    collection.fail("has more than " + std::to_string(kMaxEntries) + " entries");
  }
  return collection;
}

const Argument* find_argument(const std::vector<Argument>& arguments, const std::string& name) {
  const auto found = std::ranges::find(arguments, name, &Argument::name);
  return found == arguments.end() ? nullptr : &*found;
}

/// FlashInfer-Bench has no uint8 and no E8M0, so its int8 holds such bytes too.
void check_quantized_dtype(const Field& fill, Random::Fill kind, const std::string& dtype) {
  using enum Random::Fill;
  std::string needed = dtype == "uint8" ? "uint8" : "int8";
  if (kind == kNvfp4Scales || kind == kFp8Codes) needed = "float8_e4m3fn";
  if (kind == kFp8Scales) needed = "float32";
  if (dtype != needed) fill.fail("needs the dtype " + needed + ", got " + dtype);
}

class Reader {
 public:
  Reader(const Field& document, Dialect dialect, Findings& findings)
      : document_(document), findings_(findings) {
    definition_.place = document.where();
    definition_.dialect = dialect;
    definition_.text = document.json().dump();
  }

  Definition read() && {
    findings_.attempt([&] { definition_.name = parse_file_name(document_["name"]); });
    findings_.attempt([&] { read_labels(); });
    if (findings_.attempt([&] { read_axes(); })) findings_.attempt([&] { order_derived_axes(); });
    const bool inputs = findings_.attempt([&] { read_arguments("inputs", definition_.inputs); });
    findings_.attempt([&] { read_arguments("outputs", definition_.outputs); });
    findings_.attempt([&] { read_constraints(); });
    if (inputs) findings_.attempt([&] { read_reference(); });
    return std::move(definition_);
  }

 private:
  [[nodiscard]] bool flashinfer() const { return definition_.in_trace_format(); }

  /// For what FlashInfer's tracer writes and its schema does not allow.
  void beyond_schema(const Field& field, const std::string& what) {
    if (flashinfer()) findings_.warn(field.problem(what + ", which FlashInfer-Bench refuses"));
  }

  void read_labels() {
    const auto extension = extension_of(document_);
    if (const auto origin = extension ? extension->find("dialect") : std::nullopt) {
      definition_.imported = flashinfer();
      definition_.dialect =
          static_cast<Dialect>(origin->one_of({"flashinfer", "sol-execbench", "kernel-factory"}));
    }
    if (const auto tags = document_.find("tags")) definition_.tags = tags->strings();
    if (const auto text = document_.find("description")) definition_.description = text->text();
    definition_.legacy = !document_.find("op_type") && document_.find("type");
    const std::string key = definition_.legacy ? "type" : "op_type";
    const bool given = flashinfer() || document_.find(key);
    definition_.op_type = given ? parse_file_name(document_[key]) : "other";
  }

  /// An expression over axes, or a plain integer.
  [[nodiscard]] Expression formula(const Field& field) const {
    try {
      Expression expression(field.json().is_number_integer() ? field.json().dump()
                                                             : field.string());
      for (const std::string& name : expression.names()) {
        if (!definition_.axes.contains(name)) field.fail(name + " is not an axis");
      }
      return expression;
    } catch (const ExpressionError& error) {
      field.fail(error.what());
    }
  }

  void read_axes() {
    const auto members = limited(document_["axes"]).members();
    for (const auto& member : members) definition_.axes[member.first];
    for (const auto& member : members) {
      findings_.attempt([&] { read_axis(member.second, definition_.axes[member.first]); });
    }
  }

  void read_axis(const Field& field, Axis& axis) {
    enum : std::size_t { kConst, kVar, kExpr };
    const std::size_t type = field["type"].one_of({"const", "var", "expr"});
    if (type == kConst) axis.value = field["value"].count();
    if (type == kExpr) {
      axis.expression = formula(field["expression"]);
      beyond_schema(field["type"], "an expression");
    }
  }

  void order_derived_axes() {
    std::set<std::string> waiting;
    for (const auto& [name, axis] : definition_.axes) {
      if (axis.expression) waiting.insert(name);
    }
    while (!waiting.empty()) {
      const auto ready = std::ranges::find_if(waiting, [&](const std::string& name) {
        return std::ranges::none_of(
            definition_.axes[name].expression->names(),
            [&](const std::string& read) { return waiting.contains(read); });
      });
      if (ready == waiting.end()) {
        document_["axes"][*waiting.begin()]["expression"].fail("leads to a circle of expressions");
      }
      definition_.derived.push_back(std::move(waiting.extract(ready).value()));
    }
  }

  void read_arguments(const std::string& side, std::vector<Argument>& arguments) {
    for (const auto& member : limited(document_[side]).members()) {
      const Field& field = member.second;
      Argument argument{.name = member.first};
      const bool sound = findings_.attempt([&] { read_type(field, argument); });
      if (sound) {
        findings_.attempt([&] {
          read_strides(field, argument);
          side == "inputs" ? read_domain(field, argument) : read_alias(field, argument);
        });
      }
      arguments.push_back(std::move(argument));
    }
  }

  void read_type(const Field& field, Argument& argument) {
    if (const auto shape = field.find("shape")) {
      argument.shape.emplace();
      for (const Field& axis : limited(*shape).elements()) {
        findings_.attempt([&] { argument.shape->push_back(read_extent(axis)); });
      }
    }
    if (const auto optional = field.find("optional")) argument.optional = optional->boolean();
    argument.dtype = field["dtype"].string();
    const Element* element = find_element(argument.dtype);
    if (element == nullptr) field["dtype"].expected("a dtype such as bfloat16 or int32");
    if (element->wider) beyond_schema(field["dtype"], "the dtype " + argument.dtype);
  }

  std::string read_extent(const Field& field) {
    std::string name = field.string();
    if (definition_.axes.contains(name)) return name;
    if (!is_size(name)) field.expected("the name of an axis");
    beyond_schema(field, "a size in place of an axis");
    return name;
  }

  static std::optional<Field> extra(const Field& argument, const std::string& key) {
    const auto extension = argument.find("dropforge");
    return extension ? extension->find(key) : std::nullopt;
  }

  void read_strides(const Field& field, Argument& argument) const {
    const auto strides = extra(field, "strides");
    if (!strides) return;
    if (!argument.shape || strides->json().size() != argument.shape->size()) {
      strides->expected("a stride for each axis of the shape");
    }
    for (const Field& stride : strides->elements()) argument.strides.push_back(formula(stride));
  }

  void read_domain(const Field& field, Argument& input) const {
    const Element& element = *find_element(input.dtype);
    if (const auto fill = extra(field, "fill")) {
      input.random = parse_random(field["dropforge"], input.dtype);
      using enum Random::Fill;
      const Random::Fill kind = input.random.fill;
      if (element.kind != Element::Kind::kFloat && !input.random.is_quantized() &&
          kind != kChoices && kind != kSlots && kind != kKeyPages) {
        fill->fail("needs a floating dtype");
      }
    }
    if (const auto constant = extra(field, "constant")) input.constant = constant->boolean();
    if (const auto range = extra(field, "range")) {
      if (!input.shape || !element.is_integer()) range->fail("needs a tensor of integers");
      const auto distinct = range->find("distinct");
      input.range = {formula((*range)["low"]), formula((*range)["high"]),
                     distinct && distinct->boolean()};
    }
  }

  void read_alias(const Field& field, Argument& output) {
    if (const auto in_place = extra(field, "in_place")) output.in_place = in_place->string();
    if (find_argument(definition_.inputs, output.name) != nullptr) {
      // The tracer's way to say that an input is updated in place.
      output.in_place = output.name;
      output.name += "_out";
      if (document_["inputs"].find(output.name) || document_["outputs"].find(output.name)) {
        field.fail("is an input too");
      }
      beyond_schema(field, "an input too, so read as " + output.name + " in place");
    }
    if (output.in_place.empty()) return;
    const Argument* input = find_argument(definition_.inputs, output.in_place);
    const std::string claim = "is written over " + output.in_place;
    if (input == nullptr || !input->shape) field.fail(claim + ", which is not an input tensor");
    if (input->constant) field.fail(claim + ", which is constant");
    if (input->dtype != output.dtype && input->dtype != "unknown") {
      field.fail(claim + ", whose dtype is " + input->dtype);
    }
    if (input->shape != output.shape) {
      field.fail(claim + ", whose shape is " + Json(*input->shape).dump());
    }
    if (std::ranges::count(definition_.outputs, output.in_place, &Argument::in_place) != 0) {
      field.fail(claim + ", as another output is");
    }
    output.strides = input->strides;
  }

  /// Upstream takes any Python here, so one that cannot be evaluated is only a warning.
  void read_constraints() {
    const auto list = document_.find("constraints");
    if (!list) return;
    for (const Field& field : limited(*list).elements()) {
      try {
        Expression constraint(field.string());
        for (const std::string& name : constraint.names()) {
          if (definition_.axes.contains(name) || find_argument(definition_.inputs, name) ||
              find_argument(definition_.outputs, name)) {
            continue;
          }
          throw ExpressionError(name + " is neither an axis nor an argument");
        }
        definition_.constraints.push_back(std::move(constraint));
      } catch (const ExpressionError& error) {
        findings_.warn(field.problem(std::string("cannot be checked: ") + error.what()));
      }
    }
  }

  void read_reference() {
    if (flashinfer() && !document_.find("reference")) {
      beyond_schema(document_, "no reference");
      return;
    }
    const Field reference = document_["reference"];
    definition_.reference = reference.string();
    const auto parameters = parameters_of(definition_.reference, "run");
    if (!parameters) return adopt_tracers_reference(reference);
    order_inputs(*parameters);

    const auto custom = document_.find("custom_inputs_entrypoint");
    if (custom) definition_.custom_inputs = custom->string();
    const auto judge = document_.find("custom_correctness_entrypoint");
    if (judge) definition_.custom_correctness = judge->string();
    for (const char* key : {"custom_inputs_entrypoint", "custom_correctness_entrypoint"}) {
      const auto entry = document_.find(key);
      if (entry && !parameters_of(definition_.reference, entry->string())) {
        findings_.warn(entry->problem("the reference has no function named " + entry->string()));
      }
    }
  }

  /// The tracer copies a function `_x_reference`, and does not always give it the inputs.
  void adopt_tracers_reference(const Field& reference) {
    const std::string function = last_function(definition_.reference);
    if (!flashinfer() || !function.ends_with("_reference")) {
      reference.fail("has no top-level function named run");
    }
    const std::vector<std::string> parameters = *parameters_of(definition_.reference, function);
    std::string names;
    std::string keywords;
    for (const Argument& input : definition_.inputs) {
      if (std::ranges::count(parameters, input.name) == 0) {
        definition_.reference.clear();
        return beyond_schema(reference,
                             "no run, and " + function + " has no parameter " + input.name);
      }
      const char* joint = names.empty() ? "" : ", ";
      names.append(joint).append(input.name);
      keywords.append(joint).append(input.name).append("=").append(input.name);
    }
    definition_.reference +=
        "\n\ndef run(" + names + "):\n    return " + function + "(" + keywords + ")\n";
    beyond_schema(reference, function + " in place of run");
  }

  /// Where keys have been sorted, the order of the call shows only in `run`.
  void order_inputs(std::vector<std::string> parameters) {
    std::vector<std::string> names;
    for (const Argument& input : definition_.inputs) names.push_back(input.name);
    if (parameters.size() > names.size() &&
        std::is_permutation(names.begin(), names.end(), parameters.begin())) {
      parameters.resize(names.size());  // The rest keep their defaults.
    }
    if (names == parameters) return;
    const std::string both =
        "run takes " + Json(parameters).dump() + " and the inputs are " + Json(names).dump();
    if (std::ranges::is_permutation(names, parameters)) {
      std::ranges::sort(definition_.inputs, {}, [&](const Argument& input) {
        return std::ranges::find(parameters, input.name);
      });
      if (!flashinfer()) return;
      findings_.warn(document_["inputs"].problem(both + "; FlashInfer-Bench would mix them up"));
    } else if (!flashinfer()) {
      findings_.warn(document_["reference"].problem(both + "; SOL-ExecBench wants them equal"));
    }
  }

  const Field& document_;
  Findings& findings_;
  Definition definition_;
};

}  // namespace

Definition parse_definition(const Field& document, Dialect dialect, Findings& findings) {
  if (!document.json().is_object()) document.expected("an object");
  return Reader(document, dialect, findings).read();
}

std::string parse_file_name(const Field& field) {
  constexpr std::size_t kMaxNameBytes = 240;  // 255, less room for ".jsonl.partial"
  std::string name = field.string();
  if (name.starts_with('.') || name.find_first_of(std::string("/\0", 2)) != std::string::npos) {
    field.expected("a name with no slash and no leading dot");
  }
  if (name.size() > kMaxNameBytes) {
    field.fail("is too long for a file's name: more than " + std::to_string(kMaxNameBytes) +
               " bytes");
  }
  return name;
}

Random parse_random(const Field& recipe, const std::string& dtype) {
  using enum Random::Fill;
  Random random{static_cast<Random::Fill>(
      recipe["fill"].one_of({"normal", "unit_rows", "sigmoid", "uniform", "log_decay",
                             "mxfp4_codes", "mxfp4_scales", "nvfp4_codes", "nvfp4_scales",
                             "fp8_codes", "fp8_scales", "choices", "slots", "key_pages"}))};
  random.stated = true;
  if (random.is_quantized() || random.fill == kKeyPages) {
    check_quantized_dtype(recipe["fill"], random.fill, dtype);
  }
  if ((random.fill == kChoices || random.fill == kSlots) && dtype != "int32" && dtype != "int64") {
    recipe["fill"].fail("needs int32 or int64, got " + dtype);
  }
  if (const auto skew = recipe.find("skew"); skew && random.fill == kChoices) {
    random.skew = skew->number();
    if (random.skew < 0 || random.skew > 16) skew->expected("a number from 0 to 16");
  }
  if (const auto holes = recipe.find("holes"); holes && random.fill == kSlots) {
    random.holes = holes->number();
    if (random.holes < 0 || random.holes > 1) holes->expected("a number from 0 to 1");
  }
  if (random.fill != kUniform && random.fill != kLogDecay) return random;
  random.low = recipe["low"].number();
  random.high = recipe["high"].number();
  if (random.high < random.low) recipe["high"].expected("a number no less than low");
  if (random.fill == kLogDecay && random.low <= 0) recipe["low"].expected("a number above 0");
  return random;
}

}  // namespace dropforge::dataset
