#include "tegula/Dialect/Access.h"

#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/OpDefinition.h"
#include "mlir/IR/Operation.h"

using namespace mlir;

namespace tegula {
namespace {

void collect(Block &block, bool nested, std::vector<NamedOperation> &found) {
  for (Operation &operation : block) {
    found.push_back({&operation, operation.getName().getStringRef()});
    if (nested)
      for (Region &region : operation.getRegions())
        for (Block &inner : region)
          collect(inner, nested, found);
  }
}

} // namespace

std::vector<NamedOperation> operationsInside(void *operation) {
  std::vector<NamedOperation> found;
  for (Region &region : static_cast<Operation *>(operation)->getRegions())
    for (Block &block : region)
      collect(block, true, found);
  return found;
}

std::vector<NamedOperation> operationsOfBlock(void *block) {
  std::vector<NamedOperation> found;
  collect(*static_cast<Block *>(block), false, found);
  return found;
}

const void *typeOfValue(const void *value) {
  return Value::getFromOpaquePointer(value).getType().getAsOpaquePointer();
}

const void *contextOfType(const void *type) {
  return Type::getFromOpaquePointer(type).getContext();
}

TypeDescription describeType(const void *opaqueType) {
  TypeDescription description;
  Type type = Type::getFromOpaquePointer(opaqueType);
  if (isa<RankedTensorType, VectorType>(type)) {
    description.shape = cast<ShapedType>(type).getShape();
    type = cast<ShapedType>(type).getElementType();
  }
  llvm::raw_string_ostream(description.element) << type;
  return description;
}

std::string printOperation(void *operation, bool withLocations) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  stream.SetBuffered();
  static_cast<Operation *>(operation)->print(stream,
                                             OpPrintingFlags().enableDebugInfo(withLocations));
  stream.flush();
  return text;
}

OperationForm::OperationForm(std::string_view text, const void *resultType, const void *attributes)
    : name(OperationName(text, Attribute::getFromOpaquePointer(attributes).getContext())
               .getAsOpaquePointer()),
      resultType(resultType), attributes(attributes) {}

const void *appendOperation(const OperationForm &form, void *opaqueBlock, const void *location,
                            std::span<const uintptr_t> operands,
                            std::span<const uintptr_t> successors) {
  OperationState state(Location::getFromOpaquePointer(location),
                       OperationName::getFromOpaquePointer(form.name));
  state.attributes = cast<DictionaryAttr>(Attribute::getFromOpaquePointer(form.attributes));
  if (form.resultType)
    state.types.push_back(Type::getFromOpaquePointer(form.resultType));
  for (uintptr_t operand : operands)
    state.operands.push_back(Value::getFromOpaquePointer(reinterpret_cast<void *>(operand)));
  for (uintptr_t successor : successors)
    state.successors.push_back(reinterpret_cast<Block *>(successor));

  Operation *operation = Operation::create(state);
  auto *block = static_cast<Block *>(opaqueBlock);
  bool hasEnded = !block->empty() && block->back().hasTrait<OpTrait::IsTerminator>();
  block->getOperations().insert(hasEnded ? block->back().getIterator() : block->end(), operation);
  return form.resultType ? operation->getResult(0).getAsOpaquePointer() : nullptr;
}

} // namespace tegula
