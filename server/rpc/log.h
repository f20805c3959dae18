// The server's log, on standard error: one line an event, as text or as JSON.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

namespace cuboid::server {

enum class LogLevel { kDebug, kInfo, kWarning, kError };
enum class LogFormat { kText, kJson };

using LogField = std::pair<const char*, std::variant<int64_t, std::string_view>>;

// Lines are written by a thread of its own, and dropped if standard error cannot keep up, so that
// logging never holds up a request.
void StartLogging(LogFormat format, LogLevel level);
// Writes the lines that are left. Gives up, and returns false, if standard error is blocked.
bool StopLogging();

// Users' text belongs in fields, where it is quoted.
void Log(LogLevel level, std::string_view event, std::initializer_list<LogField> fields = {});

}  // namespace cuboid::server
