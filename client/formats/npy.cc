#include "client/formats/npy.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <optional>
#include <string_view>
#include <utility>

#include "kernels/base/status.h"

namespace cuboid::client {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kMaxHeaderBytes = size_t{1} << 16;

constexpr std::array<std::pair<std::string_view, DataType>, 12> kNpyTypes = {{
    {"b1", DataType::kBool},
    {"u1", DataType::kUint8},
    {"u2", DataType::kUint16},
    {"u4", DataType::kUint32},
    {"u8", DataType::kUint64},
    {"i1", DataType::kInt8},
    {"i2", DataType::kInt16},
    {"i4", DataType::kInt32},
    {"i8", DataType::kInt64},
    {"f2", DataType::kFp16},
    {"f4", DataType::kFp32},
    {"f8", DataType::kFp64},
}};

// The header is a Python literal: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
class HeaderParser {
 public:
  explicit HeaderParser(std::string_view text) : text_(text) {}

  Array Parse() {
    std::optional<std::string_view> descr;
    std::optional<bool> fortran_order;
    std::optional<Shape> shape;
    Expect("{");
    while (!Skip("}")) {
      const std::string_view key = String();
      Expect(":");
      if (key == "descr") {
        Require(!Skip("["), "it holds records; save one numeric field as a plain array");
        descr = String();
      } else if (key == "fortran_order") {
        fortran_order = Skip("True");
        if (!*fortran_order) Expect("False");
      } else {
        Check(key == "shape");
        shape = Tuple();
      }
      Skip(",");
    }
    if (!descr || !fortran_order || !shape) Damaged();
    Array array = Array::Dense({TypeOf(*descr), *shape}, *fortran_order);
    array.byte_swapped = descr->starts_with('>');
    return array;
  }

 private:
  [[noreturn]] static void Damaged() {
    Fail(StatusCode::kInvalidArgument, "its header is damaged; save it again with numpy.save");
  }
  static void Check(bool well_formed) {
    if (!well_formed) Damaged();
  }

  static DataType TypeOf(std::string_view descr) {
    const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
    for (const auto& [name, type] : kNpyTypes) {
      if (name == code) return type;
    }
    Fail(StatusCode::kInvalidArgument, "its dtype '", descr.substr(0, 32),
         "' is not supported; save it as bool, an integer type, or float16, 32 or 64");
  }

  bool Skip(std::string_view token) {
    text_.remove_prefix(std::min(text_.find_first_not_of(" \t\r\n"), text_.size()));
    if (!text_.starts_with(token)) return false;
    text_.remove_prefix(token.size());
    return true;
  }

  void Expect(std::string_view token) { Check(Skip(token)); }

  std::string_view String() {
    const bool single = Skip("'");
    if (!single) Expect("\"");
    const size_t end = text_.find(single ? '\'' : '"');
    Check(end != std::string_view::npos);
    const std::string_view value = text_.substr(0, end);
    text_.remove_prefix(end + 1);
    return value;
  }

  Shape Tuple() {
    Shape shape;
    Expect("(");
    while (!Skip(")")) {
      int64_t size = 0;
      const auto [end, error] = std::from_chars(text_.data(), text_.data() + text_.size(), size);
      Check(error == std::errc() && size >= 0);
      text_.remove_prefix(end - text_.data());
      shape.push_back(size);
      Require(shape.size() <= kMaxRank, "it has more than ", kMaxRank, " axes");
      Skip("L");  // Python 2 wrote long integers so.
      if (!Skip(",")) Check(text_.starts_with(')'));
    }
    return shape;
  }

  std::string_view text_;
};

Array Parse(std::string_view bytes) {
  constexpr std::string_view kTruncated = "; copy or save it again";
  Require(!bytes.starts_with("PK"), "it is a .npz archive; save one array with numpy.save");
  Require(bytes.starts_with(kMagic.substr(0, bytes.size())),
          "it is not a .npy file; save the array with numpy.save");
  Require(bytes.size() >= 12, "it is truncated", kTruncated);
  const int version = static_cast<uint8_t>(bytes[6]);
  Require(version >= 1 && version <= 3, "its format version is ", version, ", not 1, 2 or 3");
  const size_t length_bytes = version == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, bytes.data() + 8, length_bytes);
  Require(length <= kMaxHeaderBytes, "its header is longer than ", kMaxHeaderBytes, " bytes");
  const size_t start = 8 + length_bytes;
  Require(start + length <= bytes.size(), "it is truncated", kTruncated);

  Array array = HeaderParser(bytes.substr(start, length)).Parse();
  array.offset = static_cast<int64_t>(start + length);
  Require(array.offset + array.bytes() <= std::ssize(bytes), "it is truncated: ", array.type, " ",
          array.shape, " needs ", array.offset + array.bytes(), " bytes and it has ", bytes.size(),
          kTruncated);
  return array;
}

}  // namespace

Array ParseNpy(std::shared_ptr<Storage> file, const std::string& path) {
  try {
    Array array =
        Parse({reinterpret_cast<const char*>(file->bytes().data()), file->bytes().size()});
    array.storage = std::move(file);
    return array;
  } catch (const Error& error) {
    Fail(error.code(), "cannot read ", path, ": ", error.what());
  }
}

Array CreateNpy(PendingFile& file, TensorSpec spec) {
  if (spec.type == DataType::kBf16) spec.type = DataType::kFp32;
  const auto* type = std::find_if(kNpyTypes.begin(), kNpyTypes.end(),
                                  [&](const auto& entry) { return entry.second == spec.type; });
  std::string text = StrCat("{'descr': '", SizeOf(spec.type) == 1 ? '|' : '<', type->first,
                            "', 'fortran_order': False, 'shape': (");
  for (const int64_t size : spec.shape) text += StrCat(size, ", ");
  text += "), }";
  constexpr int64_t kPreamble = 10;
  Array array = Array::Dense(spec, false);
  array.offset = RoundUp(kPreamble + std::ssize(text) + 1, 64);
  const int64_t length = array.offset - kPreamble;
  text.resize(length - 1, ' ');
  const std::string header = StrCat(kMagic, '\1', '\0', static_cast<char>(length & 0xff),
                                    static_cast<char>(length >> 8), text, '\n');
  array.storage = file.Map(array.offset + array.bytes());
  std::copy(header.begin(), header.end(), reinterpret_cast<char*>(array.storage->bytes().data()));
  return array;
}

}  // namespace cuboid::client
