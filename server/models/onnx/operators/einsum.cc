// Einsum, as transposes, sums and one matrix product for each further operand.
#include <algorithm>
#include <cctype>
#include <map>
#include <string>

#include "server/models/onnx/operators/operators.h"

namespace cuboid::importer {
namespace {

// A tensor with a label for each axis. The axes under "..." have the digits, counted from the end.
struct Term {
  Value value;
  std::string labels;
};
using Sizes = std::map<char, int64_t>;

bool Has(const std::string& labels, char label) { return labels.find(label) != std::string::npos; }

// Those of `labels` that are among `others`, or those that are not.
std::string Keep(std::string labels, const std::string& others, bool among = true) {
  std::erase_if(labels, [&](char label) { return Has(others, label) != among; });
  return labels;
}

std::string DotLabels(int count) {
  std::string labels;
  while (count-- > 0) labels += static_cast<char>('0' + count);
  return labels;
}

std::string ReadLabels(std::string text, int dotted_axes) {
  const size_t dots = text.find("...");
  if (dots != std::string::npos) text.erase(dots, 3);
  Require(std::all_of(text.begin(), text.end(), [](unsigned char c) { return std::isalpha(c); }),
          "the equation may hold only letters, commas, one '...' in a term, and '->'");
  if (dots != std::string::npos) text.insert(dots, DotLabels(dotted_axes));
  return text;
}

Shape ShapeOf(const std::string& labels, const Sizes& sizes) {
  Shape shape;
  for (const char label : labels) shape.push_back(sizes.at(label));
  return shape;
}

Value InOrder(Builder& builder, const Term& term, const std::string& labels) {
  AxisOrder order;
  for (const char label : labels) order.push_back(static_cast<int>(term.labels.find(label)));
  return builder.Transpose(term.value, order);
}

// Drops the axes of length 1, which broadcast, and takes the diagonal where a label comes twice.
Term Simplified(Builder& builder, const Term& term, const Sizes& sizes) {
  std::string labels;
  for (int axis = 0; axis < term.value.rank(); ++axis) {
    if (term.value.shape[axis] != 1) labels += term.labels[axis];
  }
  Value value = Reshape(term.value, ShapeOf(labels, sizes));
  for (size_t axis = labels.size(); axis-- > 0;) {
    const char label = labels[axis];
    const size_t twin = labels.find(label);
    if (twin == axis) continue;
    AxisOrder order = IdentityOrder(labels.size());
    const auto place = order.begin() + static_cast<int>(axis);
    std::rotate(order.begin() + static_cast<int>(twin) + 1, place, place + 1);
    labels.erase(axis, 1);
    Shape merged = ShapeOf(labels, sizes);
    const int64_t length = sizes.at(label);
    merged[twin] = length * length;
    std::vector<AxisMap> maps = IdentityMaps(merged);
    maps[twin] = SliceMap(merged[twin], 0, length + 1, length);
    value = builder.Remap(Reshape(builder.Transpose(value, order), merged), maps);
  }
  return {value, labels};
}

Term SumAllBut(Builder& builder, const Term& term, const std::string& kept) {
  AxisOrder axes;
  for (int axis = 0; axis < term.value.rank(); ++axis) {
    if (!Has(kept, term.labels[axis])) axes.push_back(axis);
  }
  return {WithoutAxes(ReduceAxes(builder, term.value, axes, Reduction::kSum), axes),
          Keep(term.labels, kept)};
}

// Sums over the labels that are not `needed` later.
Term Contract(Builder& builder, Term a, Term b, const std::string& needed, const Sizes& sizes) {
  a = SumAllBut(builder, a, needed + b.labels);
  b = SumAllBut(builder, b, needed + a.labels);
  const std::string batch = Keep(Keep(a.labels, b.labels), needed);
  const std::string summed = Keep(a.labels, needed, false);
  const std::string rows = Keep(a.labels, b.labels, false);
  const std::string columns = Keep(b.labels, a.labels, false);
  const auto count = [&](const std::string& labels) {
    return ElementCount(ShapeOf(labels, sizes));
  };
  const auto matrices = [&](const Term& term, const std::string& first, const std::string& second) {
    return Reshape(InOrder(builder, term, batch + first + second),
                   {count(batch), count(first), count(second)});
  };
  // The product takes its second factor either way round, which may save a copy.
  const bool transposed = !summed.empty() && b.labels.back() == summed.back();
  const Value product =
      Product(builder, matrices(a, rows, summed),
              transposed ? matrices(b, columns, summed) : matrices(b, summed, columns), transposed);
  const std::string labels = batch + rows + columns;
  return {Reshape(product, ShapeOf(labels, sizes)), labels};
}

Values Einsum(const BoundNode& call) {
  Builder& builder = call.builder;
  std::string equation = call.Get<std::string>("equation");
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  const std::string left = equation.substr(0, arrow) + ",";
  Require(std::count(left.begin(), left.end(), ',') == std::ssize(call.inputs),
          "the equation must have one term for each input");

  std::vector<Term> terms;
  Sizes sizes;
  std::string all;
  for (size_t begin = 0; begin < left.size(); begin = left.find(',', begin) + 1) {
    const Value& x = call[terms.size()];
    const std::string text = left.substr(begin, left.find(',', begin) - begin);
    const std::string labels = ReadLabels(text, x.rank() + 3 - static_cast<int>(text.size()));
    Require(std::ssize(labels) == x.rank(), "the term '", text, "' does not fit rank ", x.rank());
    Require(x.type == call[0].type, "the inputs must have one type");
    for (int axis = 0; axis < x.rank(); ++axis) {
      int64_t& size = sizes.try_emplace(labels[axis], 1).first->second;
      size = BroadcastShape({size}, {x.shape[axis]})[0];
    }
    terms.push_back({Widened(builder, x), labels});
    all += labels;
  }

  const std::string dotted = Keep(DotLabels(kMaxRank), all);
  std::string output = dotted;
  if (arrow != std::string::npos) {
    output = ReadLabels(equation.substr(arrow + 2), static_cast<int>(dotted.size()));
  } else {
    for (const auto& [label, size] : sizes) {
      if (!Has(dotted, label) && std::count(all.begin(), all.end(), label) == 1) output += label;
    }
  }
  for (const char label : output) {
    Require(Has(all, label) && std::count(output.begin(), output.end(), label) == 1,
            "each letter of the result must come once, and from an input");
  }

  Term result = Simplified(builder, terms[0], sizes);
  for (size_t i = 1; i < terms.size(); ++i) {
    std::string needed = output;
    for (size_t later = i + 1; later < terms.size(); ++later) needed += terms[later].labels;
    result = Contract(builder, result, Simplified(builder, terms[i], sizes), needed, sizes);
  }
  result = SumAllBut(builder, result, output);
  const Value ordered = InOrder(builder, result, Keep(output, result.labels));
  return {builder.Cast(Reshape(ordered, ShapeOf(output, sizes)), call[0].type)};
}

}  // namespace

template <>
Rules RulesIn<"einsum">() {
  return {{"Einsum", "T+", Einsum, {{"equation", AttributeRule::Kind::kText, {}, true}}}};
}

}  // namespace cuboid::importer
