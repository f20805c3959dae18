// For the wheel's build: adds gettid, which came with glibc 2.30.
#pragma once

#include <sys/syscall.h>
#include_next <unistd.h>

inline pid_t gettid() { return static_cast<pid_t>(syscall(SYS_gettid)); }
