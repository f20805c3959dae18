// A tensor's elements as the text of a JSON array, read and written a piece at a time. A JSON
// library's tree would take sixteen bytes an element, and could not pause.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/base/tensor.h"
#include "server/rpc/http/rope_builder.h"

namespace cuboid::server {

// Reads an array that is flat, or nested exactly as the shape is. Throws INVALID_ARGUMENT.
class ElementReader {
 public:
  // The text's brackets must be balanced, as JsonSplitter leaves them.
  ElementReader(std::string name, TensorSpec spec, Rope text);

  // Reads up to 64 KiB, and returns whether the array has ended.
  bool Step();
  // Once it has ended: the elements, row-major.
  Rope Take() { return elements_.Take(); }

 private:
  void Read(char letter);
  void BeginItem();
  void EndWord();
  [[noreturn]] void Refuse(std::string_view fault) const;

  std::string name_;
  TensorSpec spec_;
  Rope text_;
  int64_t position_ = 0;
  int64_t missing_;
  RopeBuilder elements_;
  std::string word_;
  std::string decoded_;  // In this step.
  // For each open bracket, its items so far.
  std::vector<int64_t> counts_;
  bool after_item_ = false;
  bool is_nested_ = false;
  bool is_flat_ = false;
};

// Appends whole elements, each behind a comma. Numbers read back to the same bits.
void AppendElements(DataType type, Bytes elements, std::string& text);

}  // namespace cuboid::server
