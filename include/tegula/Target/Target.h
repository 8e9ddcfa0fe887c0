#pragma once

#include <cstdint>
#include <string>
#include <vector>

// LLVM is built without RTTI and nanobind needs it, so this boundary names no LLVM type.
// Failures are std::runtime_error.
namespace tegula {

struct Machine {
  std::string triple;
  std::string cpu;
  std::string features; ///< As in "+avx2,-avx512f".
};

Machine hostMachine();
std::string llvmVersion();

/// Sets one of LLVM's command-line options, for the whole process.
void setOption(const std::string &name, const std::string &value);

/// Links what `ir` needs from the bitcode files, runs a pass pipeline and returns the new IR.
std::string optimize(const std::string &ir, const Machine &machine, const std::string &pipeline,
                     const std::vector<std::string> &libraries);

/// Generates an object file, or assembly text (PTX for NVPTX). `level` is 0 to 3.
/// The code generator's passes that are named in `skipped`, as `opt` would name them, are left out.
std::string emit(const std::string &ir, const Machine &machine, bool assembly, int level,
                 const std::vector<std::string> &skipped);

/// An object file, linked into this process for as long as this lives.
class LoadedObject {
public:
  explicit LoadedObject(const std::string &object);
  LoadedObject(const LoadedObject &) = delete;
  ~LoadedObject();
  uintptr_t address(const std::string &symbol) const;

private:
  void *library;
};

} // namespace tegula
