// For the wheel's build: adds the part of mallinfo2, from glibc 2.33, that the server uses.
#pragma once

#include_next <malloc.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>

struct mallinfo2 {
  size_t uordblks;  // Bytes in use in the heap.
  size_t hblkhd;    // Bytes in blocks that have a mapping of their own.
};

// mallinfo is exact, but wraps at 4 GiB. malloc_info's report does not wrap, but some releases
// count the heap's free end as used. The second therefore supplies the high bits of the first.
inline struct mallinfo2 mallinfo2() {
  char* text = nullptr;
  size_t length = 0;
  if (FILE* stream = open_memstream(&text, &length)) {
    malloc_info(0, stream);
    std::fclose(stream);
  }
  // The totals of all the arenas come last.
  const auto total = [report = std::string_view(text, text ? length : 0)](std::string_view type) {
    const size_t at = report.find("size=\"", report.rfind(type));
    return at == std::string_view::npos ? 0 : std::atoll(&report[at + 6]);
  };
  const int64_t used = total("\"current\"") - total("\"fast\"") - total("\"rest\"");
  const int64_t mapped = total("\"mmap\"");
  std::free(text);
  const int64_t correction = static_cast<int32_t>(mallinfo().uordblks - used);
  return {static_cast<size_t>(used + correction), static_cast<size_t>(mapped)};
}
