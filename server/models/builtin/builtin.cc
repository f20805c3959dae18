#include "server/models/builtin/builtin.h"

#include <algorithm>
#include <array>

#include "kernels/base/status.h"
#include "server/models/builtin/operators.h"

namespace cuboid {
namespace builtin {
namespace {

struct Entry {
  std::string_view name;
  Graph (*describe)(const CheckedRequest& checked);
  bool takes_weights = false;
};

constexpr std::array kOperators = {
    Entry{"conv3d", Conv3d, true},         Entry{"conv3d_transpose", Conv3dTranspose, true},
    Entry{"max_pool3d", MaxPool3d},        Entry{"avg_pool3d", AvgPool3d},
    Entry{"transpose", Transpose},         Entry{"space_to_batch", SpaceToBatch},
    Entry{"batch_to_space", BatchToSpace}, Entry{"convert_layout", ConvertLayout},
};

class BuiltinModel final : public Model {
 public:
  BuiltinModel(const Entry& entry, const Machine& machine) : entry_(entry), machine_(machine) {
    const TensorSpec usual = {DataType::kFp32, Shape(5, -1)};
    description_ = {.name = std::string(entry.name),
                    .platform = "builtin",
                    .inputs = {{"input", usual}},
                    .outputs = {{"output", usual}}};
    if (entry.takes_weights) {
      description_.inputs.push_back({"filter", usual});
      description_.inputs.push_back({"bias", {DataType::kFp32, {-1}}, true});
    }
  }

  const ModelDescription& description() const override { return description_; }

  Graph GraphFor(const PlanRequest& request, const Team& /*team*/) const override {
    CheckNames(request);
    return entry_.describe({entry_.name, machine_, request});
  }

 private:
  void CheckNames(const PlanRequest& request) const {
    std::vector<std::string> known;
    for (const TensorSignature& input : description_.inputs) known.push_back(input.name);
    for (const RequestInput& input : request.inputs) {
      Require(std::find(known.begin(), known.end(), input.name) != known.end(), entry_.name,
              " has no input '", input.name, "'; it takes ", known);
    }
    for (const TensorSignature& input : description_.inputs) {
      const auto count =
          std::count_if(request.inputs.begin(), request.inputs.end(),
                        [&](const RequestInput& given) { return given.name == input.name; });
      Require(count > 0 || input.optional, entry_.name, " needs the input '", input.name, "'");
      Require(count <= 1, "the input '", input.name, "' is given twice");
    }
    for (const std::string& output : request.outputs) {
      Require(output == "output", entry_.name, " has no output '", output, "', only 'output'");
    }
  }

  Entry entry_;
  Machine machine_;
  ModelDescription description_;
};

}  // namespace

std::optional<TensorSpec> CheckedRequest::Find(std::string_view input) const {
  for (const RequestInput& given : request.inputs) {
    if (given.name == input) return given.spec;
  }
  return std::nullopt;
}

TensorSpec CheckedRequest::Input(std::string_view input) const { return Find(input).value(); }

Format ReadFormat(const ParameterReader& parameters, std::string_view name,
                  std::optional<Format> usual) {
  constexpr std::string_view kData = "NDHWC, NCDHW, DHWNC, DHWCN, NCDHW_VECT_C, NDHWC_VECT_W";
  constexpr std::string_view kFilter = "DHWIO, OIDHW, OIDHW_VECT_I";
  const std::optional<std::string> word = parameters.Word(name);
  const std::optional<Format> format = word ? FormatFromName(*word) : usual;
  if (format && (!usual || IsFilterFormat(*format) == IsFilterFormat(*usual))) return *format;
  const std::string choices =
      usual ? StrCat(IsFilterFormat(*usual) ? kFilter : kData) : StrCat(kData, ", ", kFilter);
  parameters.Refuse(name, "one of " + choices + ", with or without the D");
}

}  // namespace builtin

std::vector<ModelPtr> BuiltinModels(const Machine& machine) {
  std::vector<ModelPtr> models;
  models.reserve(builtin::kOperators.size());
  for (const builtin::Entry& entry : builtin::kOperators) {
    models.push_back(std::make_shared<builtin::BuiltinModel>(entry, machine));
  }
  return models;
}

}  // namespace cuboid
