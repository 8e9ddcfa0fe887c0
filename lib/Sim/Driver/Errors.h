#pragma once

#include "Abi.h"

#include <string>

namespace tegula::sim::driver {

/// Ends a driver call with `code`. `reason` says more than a real driver would.
struct Failure {
  Result code;
  std::string reason;
};

[[noreturn, gnu::format(printf, 2, 3)]] void fail(Result code, const char *format, ...);

inline void require(bool holds, const char *reason, Result code = INVALID_VALUE) {
  if (!holds)
    fail(code, "%s", reason);
}

/// What a pointer argument points to.
template <class T> T &deref(T *pointer) {
  require(pointer, "a pointer argument is null");
  return *pointer;
}

} // namespace tegula::sim::driver
