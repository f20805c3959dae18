#include "server/rpc/http/heads.h"

#include <boost/beast/core/string.hpp>
#include <boost/beast/http/rfc7230.hpp>
#include <charconv>
#include <cstdlib>
#include <sstream>
#include <string_view>

#include "server/rpc/codec/text.h"

namespace cuboid::server {

using boost::beast::iequals;

std::string RequestHead::Field(const char* name) const {
  const auto found = fields.find(name);
  return found == fields.end() ? "" : found->second;
}

std::optional<int64_t> RequestHead::Number(const char* name) const {
  if (!fields.contains(name)) return std::nullopt;
  const std::string text = Field(name);
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  Require(error == std::errc{} && end == text.data() + text.size() && number > 0, "the header ",
          name, " is '", text, "', but must be a whole number above 0");
  return number;
}

bool RequestHead::IsCompressed() const {
  const std::string coding = Field("content-encoding");
  if (coding.empty() || iequals(coding, "identity")) return false;
  Require(iequals(coding, "gzip") || iequals(coding, "deflate"), "the header content-encoding is '",
          coding, "', but must be gzip or deflate");
  return true;
}

Coding RequestHead::AcceptedCoding() const {
  std::istringstream accepted(Field("accept-encoding"));
  Coding best = Coding::kNone;
  double best_weight = 0;
  // Given the whole list, Boost 1.74 would carry a weight over to the next item.
  for (std::string item; std::getline(accepted, item, ',');) {
    const boost::beast::http::ext_list parsed(item);
    if (parsed.begin() == parsed.end()) continue;
    const auto [name, parameters] = *parsed.begin();
    double weight = 1;
    for (const auto& [key, value] : parameters) {
      if (iequals(key, "q")) weight = std::strtod(std::string(value).c_str(), nullptr);
    }
    const Coding coding = iequals(name, "gzip")      ? Coding::kGzip
                          : iequals(name, "deflate") ? Coding::kDeflate
                                                     : Coding::kNone;
    if (weight <= best_weight || (coding == Coding::kNone && !iequals(name, "identity"))) continue;
    best = coding;
    best_weight = weight;
  }
  return best;
}

int HttpStatusOf(const Error& error) {
  switch (error.code()) {
    case StatusCode::kInvalidArgument:
    case StatusCode::kFailedPrecondition:
    case StatusCode::kOutOfRange:
      return 400;
    case StatusCode::kUnauthenticated:
      return 401;
    case StatusCode::kNotFound:
      return 404;
    case StatusCode::kResourceExhausted:
      // Clients repeat a 429 by themselves, which cannot help a request that never fits.
      return std::string_view(error.what()).find("retry later") != std::string_view::npos ? 429
                                                                                          : 413;
    case StatusCode::kUnimplemented:
      return 501;
    case StatusCode::kUnavailable:
      return 503;
    case StatusCode::kDeadlineExceeded:
      return 504;
    default:
      return 500;
  }
}

std::string ErrorJson(const Error& error) { return "{\"error\":" + Quoted(error.what()) + "}\n"; }

}  // namespace cuboid::server
