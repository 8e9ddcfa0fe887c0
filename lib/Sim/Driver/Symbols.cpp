// Finding entry points by name, and the names of errors.

#include "Abi.h"

#include <dlfcn.h>
#include <string>
#include <string_view>

using namespace tegula::sim::driver;

namespace {

/// From driver version `since` on, the name stands for the entry point with this suffix.
struct Revision {
  std::string_view name;
  int since;
  const char *suffix = "_v2";
};

constexpr Revision kRevisions[] = {
    {"cuCtxCreate", 3020},
    {"cuCtxCreate", 11040, "_v3"},
    {"cuCtxCreate", 12050, "_v4"},
    {"cuCtxDestroy", 4000},
    {"cuCtxGetDevice", 13000},
    {"cuCtxPopCurrent", 4000},
    {"cuCtxPushCurrent", 4000},
    {"cuCtxSynchronize", 13000},
    {"cuDeviceGetUuid", 11040},
    {"cuDevicePrimaryCtxRelease", 11000},
    {"cuDevicePrimaryCtxReset", 11000},
    {"cuDevicePrimaryCtxSetFlags", 11000},
    {"cuDeviceTotalMem", 3020},
    {"cuEventDestroy", 4000},
    {"cuEventElapsedTime", 12080},
    {"cuGetProcAddress", 12000},
    {"cuIpcOpenMemHandle", 11000},
    {"cuLaunchHostFunc", 13010},
    {"cuLinkAddData", 6050},
    {"cuLinkAddFile", 6050},
    {"cuLinkCreate", 6050},
    {"cuMemAlloc", 3020},
    {"cuMemAllocHost", 3020},
    {"cuMemFree", 3020},
    {"cuMemGetAddressRange", 3020},
    {"cuMemGetInfo", 3020},
    {"cuMemHostGetDevicePointer", 3020},
    {"cuMemHostRegister", 6050},
    {"cuMemcpy2D", 3020},
    {"cuMemcpy2DAsync", 3020},
    {"cuMemcpyDtoD", 3020},
    {"cuMemcpyDtoDAsync", 3020},
    {"cuMemcpyDtoH", 3020},
    {"cuMemcpyDtoHAsync", 3020},
    {"cuMemcpyHtoD", 3020},
    {"cuMemcpyHtoDAsync", 3020},
    {"cuMemsetD16", 3020},
    {"cuMemsetD32", 3020},
    {"cuMemsetD8", 3020},
    {"cuModuleGetGlobal", 3020},
    {"cuStreamBeginCapture", 10010},
    {"cuStreamDestroy", 4000},
    {"cuStreamGetCtx", 12050},
};

void *ownLibrary() {
  static void *library = [] {
    Dl_info info;
    dladdr(reinterpret_cast<void *>(&ownLibrary), &info);
    return dlopen(info.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  }();
  return library;
}

Result describe(int code, const char **text, bool asName) {
  if (!text)
    return INVALID_VALUE;
  switch (code) {
  case SUCCESS:
    *text = asName ? "CUDA_SUCCESS" : "no error";
    return SUCCESS;
#define X(name, value, meaning)                                                                    \
  case value:                                                                                      \
    *text = asName ? "CUDA_ERROR_" #name : meaning;                                                \
    return SUCCESS;
    TEGULA_CUDA_ERRORS(X)
#undef X
  }
  *text = nullptr;
  return INVALID_VALUE;
}

} // namespace

extern "C" {

Result cuGetErrorName(int code, const char **name) { return describe(code, name, true); }
Result cuGetErrorString(int code, const char **text) { return describe(code, text, false); }

Result cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t, int *status) {
  if (!name || !function)
    return INVALID_VALUE;
  const char *suffix = "";
  for (const Revision &revision : kRevisions)
    if (revision.name == name && revision.since <= version)
      suffix = revision.suffix;
  bool isOurs = std::string_view(name).starts_with("cu");
  *function = isOurs ? dlsym(ownLibrary(), (std::string(name) + suffix).c_str()) : nullptr;
  dlerror();
  if (status)
    *status = *function ? 0 : 1;
  return SUCCESS;
}
}
