#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// The ways into the IR that a compile takes thousands of times, and for which MLIR's bindings make
// several Python objects each. As in Registration.h, MLIR's objects go by their opaque pointers.
namespace tegula {

struct NamedOperation {
  void *operation;
  std::string_view name; ///< One name of one context has one address.
};

/// All that an operation holds, in program order, each before those that it holds.
std::vector<NamedOperation> operationsInside(void *operation);
std::vector<NamedOperation> operationsOfBlock(void *block);

const void *typeOfValue(const void *value);
const void *contextOfType(const void *type);

struct TypeDescription {
  std::string element;
  std::vector<int64_t> shape; ///< Of a tile or a vector.
};
TypeDescription describeType(const void *type);

std::string printOperation(void *operation, bool withLocations);

/// All of an operation but its operands, successors and place. It has one result or none.
struct OperationForm {
  OperationForm(std::string_view name, const void *resultType, const void *attributes);
  void *name;
  const void *resultType, *attributes;
};

/// Adds an operation to a block, before its terminator if it has one. Returns the result, or null.
const void *appendOperation(const OperationForm &form, void *block, const void *location,
                            std::span<const uintptr_t> operands,
                            std::span<const uintptr_t> successors);

} // namespace tegula
