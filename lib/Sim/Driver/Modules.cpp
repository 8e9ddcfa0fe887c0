// Loading and linking. The simulator runs PTX, so it has no use for a cubin.

#include "Machine.h"

#include <cstdio>
#include <cstring>
#include <fstream>
#include <sstream>
#include <string_view>

using namespace tegula::sim;
using namespace tegula::sim::driver;

namespace {

/// A linked image is its PTX texts with this between them.
constexpr char kSeparator = '\x1e';
constexpr int kPtxInput = 1;

bool isBinary(const char *image) {
  return !strncmp(image, "\177ELF", 4) || !strncmp(image, "\x50\xed\x55\xba", 4) ||
         !strncmp(image, "\xb1\x43\x62\x46", 4);
}

[[noreturn]] void refuseBinary() {
  fail(NO_BINARY_FOR_GPU, "the simulator runs PTX, and cannot run a cubin or a fat binary");
}

/// The error log among a call's CUjit_options.
struct Log {
  char *text = nullptr;
  size_t size = 0;

  static Log among(unsigned count, const int *options, void **values) {
    require(!count || (options && values), "a pointer argument is null");
    Log log;
    for (unsigned i = 0; i < count; ++i) {
      if (options[i] == 5)
        log.text = static_cast<char *>(values[i]);
      else if (options[i] == 6)
        log.size = unsigned(reinterpret_cast<uintptr_t>(values[i]));
    }
    return log;
  }
};

/// Notes the `.target` directive, for when the simulator changes its architecture.
void noteTarget(LoadedModule &module, const std::string &source) {
  size_t at = source.find("\n.target");
  int sm = 0;
  char suffix = 0;
  if (at != source.npos &&
      sscanf(source.substr(at, 64).c_str(), " .target sm_%3d%c", &sm, &suffix)) {
    module.targetSm = std::max(module.targetSm, sm);
    if (suffix == 'a' || (suffix == 'f' && !module.targetSuffix))
      module.targetSuffix = suffix;
  }
}

std::shared_ptr<LoadedModule> load(const std::vector<std::string> &sources, Log log) {
  auto module = std::make_shared<LoadedModule>(currentContext());
  try {
    module->code = Module::load(sources, machine().chip->sm, module->memory);
  } catch (const LoadError &error) {
    if (log.text && log.size)
      snprintf(log.text, log.size, "%s", error.what());
    else if (machine().printReports)
      fprintf(stderr, "tegula simulator: %s\n", error.what());
    throw Failure{INVALID_PTX, error.what()};
  }
  for (const std::string &source : sources)
    noteTarget(*module, source);
  return module;
}

Handle loadImage(const char *image, Log log) {
  currentContext();
  if (isBinary(&deref(image)))
    refuseBinary();
  std::vector<std::string> sources;
  std::istringstream texts(image);
  for (std::string text; std::getline(texts, text, kSeparator);)
    sources.push_back(std::move(text));
  require(!sources.empty(), "the image is empty", INVALID_IMAGE);
  return machine().modules.add(load(sources, log));
}

std::string readFile(const char *path) {
  std::ifstream file(&deref(path), std::ios::binary);
  if (!file)
    fail(FILE_NOT_FOUND, "cannot read %s", path);
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

void addInput(Handle linker, int type, const std::string &text) {
  auto &sources = machine().linkers.get(linker)->sources;
  if (type != kPtxInput || isBinary(text.c_str()))
    refuseBinary();
  sources.emplace_back(text.c_str());
}

const std::shared_ptr<LoadedModule> &moduleOf(Handle handle) {
  currentContext();
  return machine().modules.get(handle);
}

} // namespace

extern "C" {

Result cuModuleLoadDataEx(Handle *module, const char *image, unsigned count, int *options,
                          void **values) {
  return call([&] {
    deref(module);
    *module = loadImage(image, Log::among(count, options, values));
  });
}

Result cuModuleLoadData(Handle *module, const char *image) {
  return cuModuleLoadDataEx(module, image, 0, nullptr, nullptr);
}

Result cuModuleLoad(Handle *module, const char *path) {
  return call([&] {
    deref(module);
    *module = loadImage(readFile(path).c_str(), {});
  });
}

Result cuModuleUnload(Handle handle) {
  return call([&] {
    for (auto &[name, function] : moduleOf(handle)->functions)
      machine().functions.remove(function);
    drain(*moduleOf(handle)->context);
    machine().modules.remove(handle);
  });
}

Result cuModuleGetFunction(Handle *function, Handle handle, const char *name) {
  return call([&] {
    auto &module = moduleOf(handle);
    auto &kernels = module->code->kernels();
    for (size_t index = 0; index < kernels.size(); ++index) {
      if (kernels[index].name != &deref(name))
        continue;
      Handle &known = module->functions[name];
      if (!known)
        known = machine().functions.add(std::make_shared<Function>(
            module->context, module, index,
            Chip::kDefaultShared - int(kernels[index].staticSharedBytes)));
      deref(function) = known;
      return;
    }
    fail(NOT_FOUND, "the module has no kernel named %s", &deref(name));
  });
}

Result cuModuleGetGlobal_v2(Address *address, size_t *size, Handle module, const char *name) {
  return call([&] {
    auto variable = moduleOf(module)->code->variable(&deref(name));
    if (!variable)
      fail(NOT_FOUND, "the module has no variable named %s", name);
    if (address)
      *address = variable->address;
    if (size)
      *size = variable->size;
  });
}

Result cuLinkCreate_v2(unsigned count, int *options, void **values, Handle *handle) {
  return call([&] {
    Log log = Log::among(count, options, values);
    deref(handle) = machine().linkers.add(
        std::make_shared<Linker>(Linker{&currentContext(), {}, {}, log.text, log.size}));
  });
}

Result cuLinkAddData_v2(Handle linker, int type, const char *data, size_t size, const char *,
                        unsigned, int *, void **) {
  return call([&] { addInput(linker, type, {&deref(data), size}); });
}

Result cuLinkAddFile_v2(Handle linker, int type, const char *path, unsigned, int *, void **) {
  return call([&] { addInput(linker, type, readFile(path)); });
}

Result cuLinkComplete(Handle handle, void **image, size_t *size) {
  return call([&] {
    Linker &linker = *machine().linkers.get(handle);
    require(!linker.sources.empty(), "there is nothing to link");
    load(linker.sources, {linker.log, linker.logSize});
    linker.image.clear();
    for (const std::string &source : linker.sources)
      linker.image += source + kSeparator;
    deref(image) = linker.image.data();
    if (size)
      *size = linker.image.size() + 1;
  });
}

Result cuLinkDestroy(Handle linker) {
  return call([&] { machine().linkers.remove(linker); });
}
}
