#include "Code.h"

#include <cfenv>

namespace tegula::sim {
namespace {

/// The host may have changed the rounding mode, or turned on flushing to zero.
class DefaultFloatEnvironment {
public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved); }

private:
  std::fenv_t saved;
};

struct DecodedModule final : Module {
  const std::vector<KernelInfo> &kernels() const override { return code.infos; }

  std::optional<Allocation> variable(const std::string &name) const override {
    auto found = code.variables.find(name);
    return found == code.variables.end() ? std::nullopt : std::optional(found->second);
  }

  LaunchResult run(size_t kernel, const Launch &launch, const DeviceMemory &memory) const override {
    DefaultFloatEnvironment environment;
    return execute(code, kernel, launch, memory);
  }

  Code code;
};

} // namespace

std::unique_ptr<Module> Module::load(const std::vector<std::string> &sources, int sm,
                                     DeviceMemory &memory) {
  DefaultFloatEnvironment environment;
  auto module = std::make_unique<DecodedModule>();
  module->code.sm = sm;
  module->code.sources = sources;
  parse(module->code, memory);
  return module;
}

} // namespace tegula::sim
