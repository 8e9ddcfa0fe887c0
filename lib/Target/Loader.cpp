#include "tegula/Target/Target.h"

#include "Errors.h"

#include "llvm/ExecutionEngine/Orc/LLJIT.h"

#include <atomic>

using namespace llvm;

namespace tegula {

/// Never destroyed: pool threads may still be in a kernel when the process exits.
static orc::LLJIT &linker() {
  static orc::LLJIT *instance = [] {
    initializeLLVM();
    return check(orc::LLJITBuilder().setPlatformSetUp(orc::setUpInactivePlatform).create())
        .release();
  }();
  return *instance;
}

LoadedObject::LoadedObject(const std::string &object) {
  static std::atomic<uint64_t> serial;
  orc::JITDylib &created = check(linker().createJITDylib("kernel" + std::to_string(serial++)));
  library = &created;
  check(linker().addObjectFile(created, MemoryBuffer::getMemBufferCopy(object)));
}

LoadedObject::~LoadedObject() {
  auto &session = linker().getExecutionSession();
  consumeError(session.removeJITDylib(*static_cast<orc::JITDylib *>(library)));
}

uintptr_t LoadedObject::address(const std::string &symbol) const {
  return check(linker().lookup(*static_cast<orc::JITDylib *>(library), symbol)).getValue();
}

} // namespace tegula
