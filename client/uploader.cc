#include "client/uploader.h"

#include <google/protobuf/io/coded_stream.h>

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "client/box_copy.h"
#include "client/unary_call.h"

namespace cuboid::client {
namespace {

void ReadBox(const Input& input, const Box& box, std::byte* out) {
  if (input.read) return input.read(box, out);
  const int64_t width = SizeOf(input.tensor.spec.type);
  PackBox(input.tensor.data, DenseStrides(input.tensor.spec.shape, width), box, width, out);
}

// What precedes the contents of a length-delimited field.
std::string FieldPrefix(int number, size_t length) {
  using google::protobuf::io::CodedOutputStream;
  constexpr uint32_t kLengthDelimited = 2;
  std::array<uint8_t, 16> bytes{};
  uint8_t* end = CodedOutputStream::WriteTagToArray(number << 3 | kLengthDelimited, bytes.data());
  end = CodedOutputStream::WriteVarint64ToArray(length, end);
  return {bytes.data(), end};
}

}  // namespace

Uploader::Uploader(const Request& request) : request_(request) {
  for (const Input& input : request.inputs) {
    const int64_t bytes = input.tensor.spec.bytes();
    Require(input.read || input.tensor.data != nullptr || bytes == 0, "the input '", input.name,
            "' has neither data nor a reader");
    total_bytes_ = CheckedAdd(total_bytes_, bytes);
  }
}

grpc::ByteBuffer Uploader::Header(const RunOptions& options) {
  v1::RunRequest message;
  v1::RunHeader& header = *message.mutable_header();
  header.set_model(request_.model);
  header.set_version(request_.version);
  header.set_id(request_.id);
  header.set_follows_upload_order(true);
  header.set_profile(options.profile);
  header.set_report_progress(static_cast<bool>(options.on_windows));
  header.mutable_outputs()->Assign(request_.outputs.begin(), request_.outputs.end());
  for (const auto& [key, value] : request_.parameters) {
    (*header.mutable_parameters())[key].set_text(value);
  }
  std::vector<std::pair<int64_t, int>> by_size;
  for (const Input& input : request_.inputs) {
    const TensorSpec& spec = input.tensor.spec;
    by_size.emplace_back(spec.bytes(), header.inputs_size());
    v1::Input& entry = *header.add_inputs();
    entry.set_name(input.name);
    entry.set_type(static_cast<v1::DataType>(spec.type));
    entry.mutable_shape()->Assign(spec.shape.begin(), spec.shape.end());
  }
  // Riding here saves a round trip. Smallest first, because a tensor that decides a shape has to.
  std::sort(by_size.begin(), by_size.end());
  for (const auto& [bytes, index] : by_size) {
    if (bytes == 0 || encoded_bytes_ + bytes > kChunkBytes) continue;
    const Input& input = request_.inputs[index];
    std::string& data = *header.mutable_inputs(index)->mutable_data();
    data.resize(bytes);
    ReadBox(input, WholeBox(input.tensor.spec.shape), reinterpret_cast<std::byte*>(data.data()));
    encoded_bytes_ += bytes;
  }
  return Serialize(message);
}

void Uploader::Follow(const v1::Acceptance& acceptance) {
  int64_t bytes = encoded_bytes_;
  for (const v1::Upload& upload : acceptance.uploads()) {
    Require(upload.tensor() < request_.inputs.size(), "it asks for input ", upload.tensor(), " of ",
            request_.inputs.size());
    const TensorSpec& spec = request_.inputs[upload.tensor()].tensor.spec;
    if (spec.elements() == 0) continue;
    uploads_.push_back({upload.tensor(),
                        BoxGrid(spec.shape, {upload.box_shape().begin(), upload.box_shape().end()},
                                {upload.axis_order().begin(), upload.axis_order().end()})});
    bytes = CheckedAdd(bytes, spec.bytes());
  }
  Require(bytes == total_bytes_, "it asks for ", bytes, " bytes of input, out of ", total_bytes_);
}

grpc::ByteBuffer Uploader::NextChunk() {
  const uint32_t tensor = uploads_.front().tensor;
  const Box box = uploads_.front().grid[uploads_.front().next++];
  if (uploads_.front().next == uploads_.front().grid.size()) uploads_.pop_front();

  const Input& input = request_.inputs[tensor];
  const int64_t width = SizeOf(input.tensor.spec.type);
  const int64_t bytes = ElementCount(box.shape) * width;
  const Shape strides = DenseStrides(input.tensor.spec.shape, width);
  const std::byte* data = nullptr;
  if (!input.read && RunBytes(box.shape, strides, width) == bytes) {
    data = input.tensor.data + ByteOffset(box, strides);
  } else {
    if (staging_.size() < bytes) staging_ = Buffer(bytes);
    ReadBox(input, box, staging_.data());
    data = staging_.data();
  }
  encoded_bytes_ += bytes;

  // Protobuf would copy the elements twice, so it encodes only what comes before them.
  v1::Chunk chunk;
  chunk.set_tensor(tensor);
  chunk.mutable_offset()->Assign(box.offset.begin(), box.offset.end());
  chunk.mutable_shape()->Assign(box.shape.begin(), box.shape.end());
  const std::string start =
      chunk.SerializeAsString() + FieldPrefix(v1::Chunk::kDataFieldNumber, bytes);
  const std::array slices = {
      grpc::Slice(FieldPrefix(v1::RunRequest::kChunkFieldNumber, start.size() + bytes) + start),
      grpc::Slice(data, bytes, grpc::Slice::STATIC_SLICE)};
  return {slices.data(), slices.size()};
}

}  // namespace cuboid::client
