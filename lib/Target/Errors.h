#pragma once

#include "llvm/Support/Error.h"

#include <stdexcept>

namespace tegula {

/// Registers the targets, and turns LLVM's fatal errors into exceptions. Safe to call again.
void initializeLLVM();

inline void check(llvm::Error error) {
  if (error)
    throw std::runtime_error(llvm::toString(std::move(error)));
}

template <typename T> T check(llvm::Expected<T> value) {
  check(value.takeError());
  return std::forward<T>(*value);
}

} // namespace tegula
