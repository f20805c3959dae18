// nifti_clib supplies only the header structs and quaternion arithmetic. Its own reader zeroes NaN
// and may open a different file than it was given, and its writer reports no errors.
#include "client/formats/nifti.h"

#include <nifti2_io.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/base/status.h"

namespace cuboid::client {
namespace {

constexpr int kMaxAxes = 7;
constexpr int64_t kExtensionFlagBytes = 4;
constexpr int64_t kBlockBytes = int64_t{1} << 20;
constexpr int64_t kMaxDeflateRatio = 1032;
constexpr std::string_view kAgain = "; copy or download it again";

constexpr std::array<std::pair<int, DataType>, 10> kTypes = {{
    {NIFTI_TYPE_UINT8, DataType::kUint8},
    {NIFTI_TYPE_UINT16, DataType::kUint16},
    {NIFTI_TYPE_UINT32, DataType::kUint32},
    {NIFTI_TYPE_UINT64, DataType::kUint64},
    {NIFTI_TYPE_INT8, DataType::kInt8},
    {NIFTI_TYPE_INT16, DataType::kInt16},
    {NIFTI_TYPE_INT32, DataType::kInt32},
    {NIFTI_TYPE_INT64, DataType::kInt64},
    {NIFTI_TYPE_FLOAT32, DataType::kFp32},
    {NIFTI_TYPE_FLOAT64, DataType::kFp64},
}};

template <typename Header>
constexpr int kVersion = std::is_same_v<Header, nifti_1_header> ? 1 : 2;

// The two headers hold the same fields in different widths.
template <typename Field, typename Value>
void Set(Field& field, Value value) {
  field = static_cast<Field>(value);
}

// zlib reads plain files too.
class GzipReader {
 public:
  explicit GzipReader(const std::string& path) : file_(gzopen(path.c_str(), "rbe"), gzclose) {
    Require(file_ != nullptr, "it cannot be opened");
    gzbuffer(file_.get(), kBlockBytes / 4);
  }

  bool compressed() const { return gzdirect(file_.get()) == 0; }

  void Read(void* data, int64_t bytes) {
    Require(ReadSome(data, bytes) == bytes, "it is truncated", kAgain);
  }

  void SkipTo(int64_t offset) { gzseek(file_.get(), offset, SEEK_SET); }

  // The checksum comes last.
  void ReadToEnd() {
    std::vector<std::byte> rest(kBlockBytes);
    while (ReadSome(rest.data(), kBlockBytes) > 0) continue;
  }

 private:
  int64_t ReadSome(void* data, int64_t bytes) {
    const size_t count = gzfread(data, 1, bytes, file_.get());
    int error = Z_OK;
    gzerror(file_.get(), &error);
    Require(error == Z_OK, error == Z_BUF_ERROR ? "it is truncated" : "its gzip data is damaged",
            kAgain);
    return static_cast<int64_t>(count);
  }

  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

template <typename Header>
Geometry GeometryOf(const Header& header) {
  Geometry geometry{.qform_code = header.qform_code,
                    .sform_code = header.sform_code,
                    .units = static_cast<uint8_t>(header.xyzt_units),
                    .time_step = header.dim[0] > 3 ? header.pixdim[4] : 1,
                    .time_offset = header.toffset,
                    .nifti_version = kVersion<Header>};
  for (int axis = 0; axis < 3; ++axis) {
    const double size = std::abs(header.pixdim[axis + 1]);
    geometry.voxel_size[axis] = std::isnormal(size) ? size : 1;
  }
  const auto [dx, dy, dz] = geometry.voxel_size;
  const nifti_dmat44 qform = nifti_quatern_to_dmat44(
      header.quatern_b, header.quatern_c, header.quatern_d, header.qoffset_x, header.qoffset_y,
      header.qoffset_z, dx, dy, dz, header.pixdim[0]);
  for (int column = 0; column < 4; ++column) {
    for (int row = 0; row < 3; ++row) geometry.qform[row][column] = qform.m[row][column];
    geometry.sform[0][column] = header.srow_x[column];
    geometry.sform[1][column] = header.srow_y[column];
    geometry.sform[2][column] = header.srow_z[column];
  }
  return geometry;
}

// Reads the header past its first field, and describes the voxels.
template <typename Header>
Volume ReadHeader(GzipReader& reader, bool swapped) {
  Header header{};
  reader.Read(reinterpret_cast<char*>(&header) + sizeof(int32_t), sizeof(header) - sizeof(int32_t));
  if (swapped) swap_nifti_header(&header, kVersion<Header>);
  Require(std::string_view(header.magic, 3) == StrCat("n+", kVersion<Header>),
          "it is not a single-file NIfTI; convert an Analyze or .hdr/.img pair to .nii");
  const auto* type = std::find_if(kTypes.begin(), kTypes.end(), [&](const auto& entry) {
    return entry.first == header.datatype;
  });
  Require(type != kTypes.end(), "its voxel type ", nifti_datatype_string(header.datatype),
          " is not supported; save it with integer, float32 or float64 voxels");
  Require(header.dim[0] >= 1 && header.dim[0] <= kMaxAxes, "its header gives ", header.dim[0],
          " axes", kAgain);
  Shape shape;
  for (int axis = 1; axis <= header.dim[0]; ++axis) shape.push_back(header.dim[axis]);
  Require(ElementCount(shape) > 0, "its header gives the shape ", shape, kAgain);
  Require(header.vox_offset >= 0 && static_cast<double>(header.vox_offset) < kMaxSize,
          "its header puts the voxels at byte ", static_cast<double>(header.vox_offset), kAgain);

  Array array = Array::Dense({type->second, shape}, true);
  array.offset = std::max(static_cast<int64_t>(header.vox_offset),
                          int64_t{sizeof(header)} + kExtensionFlagBytes);
  array.byte_swapped = swapped;
  if (std::isfinite(header.scl_slope) && header.scl_slope != 0) {
    array.scaling = {header.scl_slope, std::isfinite(header.scl_inter) ? header.scl_inter : 0};
  }
  return {array, GeometryOf(header)};
}

Volume Read(const std::string& path, const std::shared_ptr<Storage>& file) {
  GzipReader reader(path);
  uint32_t size = 0;
  reader.Read(&size, sizeof(size));
  const bool swapped = size > std::numeric_limits<uint16_t>::max();
  if (swapped) size = __builtin_bswap32(size);
  Require(size == sizeof(nifti_1_header) || size == sizeof(nifti_2_header),
          "it is not a NIfTI file; check that its name fits its format");
  Volume volume = size == sizeof(nifti_1_header) ? ReadHeader<nifti_1_header>(reader, swapped)
                                                 : ReadHeader<nifti_2_header>(reader, swapped);
  Array& array = volume.array;
  const int64_t needed = array.offset + array.bytes();
  Require(needed / (reader.compressed() ? kMaxDeflateRatio : 1) <= std::ssize(file->bytes()),
          "it is truncated: ", array.type, " ", array.shape, " needs ", needed,
          " bytes and it has ", file->bytes().size(), kAgain);
  if (!reader.compressed()) {
    array.storage = file;
    return volume;
  }
  reader.SkipTo(std::exchange(array.offset, 0));
  array.storage = std::make_shared<Storage>(array.bytes());
  reader.Read(array.storage->bytes().data(), array.bytes());
  reader.ReadToEnd();
  return volume;
}

template <typename Header>
void SetGeometry(Header& header, const Geometry& geometry) {
  Set(header.qform_code, geometry.qform_code);
  Set(header.sform_code, geometry.sform_code);
  Set(header.xyzt_units, geometry.units);
  Set(header.toffset, geometry.time_offset);
  Set(header.pixdim[4], geometry.time_step);
  nifti_dmat44 qform{};
  for (int column = 0; column < 4; ++column) {
    for (int row = 0; row < 3; ++row) qform.m[row][column] = geometry.qform[row][column];
    Set(header.srow_x[column], geometry.sform[0][column]);
    Set(header.srow_y[column], geometry.sform[1][column]);
    Set(header.srow_z[column], geometry.sform[2][column]);
  }
  double b = 0;
  double c = 0;
  double d = 0;
  double handedness = 1;
  nifti_dmat44_to_quatern(qform, &b, &c, &d, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr,
                          &handedness);
  Set(header.quatern_b, b);
  Set(header.quatern_c, c);
  Set(header.quatern_d, d);
  Set(header.qoffset_x, geometry.qform[0][3]);
  Set(header.qoffset_y, geometry.qform[1][3]);
  Set(header.qoffset_z, geometry.qform[2][3]);
  Set(header.pixdim[0], handedness);
  for (int axis = 0; axis < 3; ++axis) Set(header.pixdim[axis + 1], geometry.voxel_size[axis]);
}

template <typename Header>
Array Create(PendingFile& file, const TensorSpec& spec, const Geometry& geometry) {
  Array array = Array::Dense(spec, true);
  array.offset = sizeof(Header) + kExtensionFlagBytes;

  Header header{};
  header.sizeof_hdr = sizeof(Header);
  std::memcpy(header.magic, kVersion<Header> == 1 ? "n+1" : "n+2\0\r\n\032\n",
              sizeof(header.magic));
  Set(header.dim[0], std::max(spec.rank(), 1));
  for (int axis = 0; axis < kMaxAxes; ++axis) {
    Set(header.dim[axis + 1], axis < spec.rank() ? spec.shape[axis] : 1);
    header.pixdim[axis + 1] = 1;
  }
  for (const auto& [code, type] : kTypes) {
    if (type == spec.type) Set(header.datatype, code);
  }
  Set(header.bitpix, 8 * SizeOf(spec.type));
  Set(header.vox_offset, array.offset);
  header.scl_slope = 1;
  SetGeometry(header, geometry);

  const int64_t size = array.offset + array.bytes();
  array.storage =
      HasExtension(file.path(), ".gz") ? std::make_shared<Storage>(size) : file.Map(size);
  std::memset(array.storage->bytes().data(), 0, array.offset);
  std::memcpy(array.storage->bytes().data(), &header, sizeof(header));
  return array;
}

}  // namespace

Volume ReadNifti(const std::string& path) {
  const std::shared_ptr<Storage> file = MapForReading(path);
  try {
    return Read(path, file);
  } catch (const Error& error) {
    Fail(error.code(), "cannot read ", path, ": ", error.what());
  }
}

Array CreateNifti(PendingFile& file, TensorSpec spec, const Geometry& geometry) {
  Require(spec.rank() <= kMaxAxes && spec.elements() > 0, "NIfTI cannot hold a result of shape ",
          spec.shape, "; write a .npy file");
  if (spec.type == DataType::kBool) spec.type = DataType::kUint8;
  if (spec.type == DataType::kFp16 || spec.type == DataType::kBf16) spec.type = DataType::kFp32;
  const bool wide = std::any_of(spec.shape.begin(), spec.shape.end(), [](int64_t size) {
    return size > std::numeric_limits<int16_t>::max();
  });
  return wide || geometry.nifti_version == 2 ? Create<nifti_2_header>(file, spec, geometry)
                                             : Create<nifti_1_header>(file, spec, geometry);
}

void FinishNifti(PendingFile& file, const Array& voxels) {
  if (!HasExtension(file.path(), ".gz")) return;
  constexpr int kGzipWindow = 16 + MAX_WBITS;
  z_stream stream{};
  if (deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, kGzipWindow, 8, Z_DEFAULT_STRATEGY) != Z_OK) {
    throw std::bad_alloc();
  }
  const std::unique_ptr<z_stream, int (*)(z_stream*)> owner(&stream, deflateEnd);
  std::span<std::byte> rest = voxels.storage->bytes();
  std::string block(kBlockBytes, '\0');
  for (int status = Z_OK; status != Z_STREAM_END;) {
    const size_t offered = std::min<size_t>(rest.size(), kBlockBytes);
    stream.next_in = reinterpret_cast<Bytef*>(rest.data());
    stream.avail_in = offered;
    stream.next_out = reinterpret_cast<Bytef*>(block.data());
    stream.avail_out = kBlockBytes;
    status = deflate(&stream, offered == rest.size() ? Z_FINISH : Z_NO_FLUSH);
    rest = rest.subspan(offered - stream.avail_in);
    file.Append({block.data(), block.size() - stream.avail_out});
  }
}

}  // namespace cuboid::client
