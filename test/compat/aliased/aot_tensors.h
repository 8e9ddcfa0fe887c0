// As much of PyTorch's C interface as the models of check_aot_inductor.py use. Nothing is freed.

#include <cuda.h>

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

struct Tensor {
  CUdeviceptr address;
  int64_t itemBytes, shape[4];
};
using AtenTensorHandle = Tensor *;
using cudaStream_t = CUstream;
using DeviceStreamType = CUstream;
using AOTIProxyExecutorHandle = void *;

struct RAIIAtenTensorHandle {
  Tensor *tensor;
  RAIIAtenTensorHandle(Tensor *tensor = nullptr) : tensor(tensor) {}
  operator Tensor *() const { return tensor; }
  void *data_ptr() const { return reinterpret_cast<void *>(tensor->address); }
  int64_t *sizes() const { return tensor->shape; }
  Tensor *release() { return tensor; }
  void reset() {}
};

// A type is known by its size.
constexpr int cached_torch_dtype_uint8 = 1, cached_torch_dtype_float16 = 2,
              cached_torch_dtype_float32 = 4, cached_torch_dtype_int32 = 4,
              cached_torch_device_type_cuda = 0;

inline int aoti_torch_empty_strided(int rank, const int64_t *shape, const int64_t *strides,
                                    int itemBytes, int, int, Tensor **made) {
  int64_t last = 0;
  for (int axis = 0; axis < rank; ++axis)
    last += (shape[axis] ? shape[axis] - 1 : 0) * strides[axis];
  *made = new Tensor{0, itemBytes, {}};
  return cuMemAlloc(&(*made)->address, (last + 1) * itemBytes);
}

inline Tensor *reinterpret_tensor_wrapper(Tensor *base, int, const int64_t *, const int64_t *,
                                          int64_t offset) {
  return new Tensor{base->address + offset * base->itemBytes, base->itemBytes, {}};
}

inline auto steal_from_raw_handles_to_raii_handles(Tensor **tensors, int count) {
  return std::vector<RAIIAtenTensorHandle>(tensors, tensors + count);
}

namespace c10 {
inline int64_t div_floor_integer(int64_t a, int64_t b) {
  return a / b - (a % b && (a < 0) != (b < 0));
}
} // namespace c10

#define wrap_with_raii_handle_if_needed RAIIAtenTensorHandle
#define AOTI_TORCH_ERROR_CODE_CHECK(call)                                                          \
  if (call)                                                                                        \
  throw std::runtime_error(#call)
#define AOTI_TORCH_WARN(text) throw std::runtime_error(text)
#define aoti_torch_clone_preserve_strides(...)
#define __check_inputs_outputs(...)
#define _check_aoti_runtime_check_inputs_env() false
#define assert_size_stride(...)

struct AOTICudaStreamGuard {
  AOTICudaStreamGuard(CUstream, int) {}
};

struct Modules {
  std::vector<CUmodule> loaded_modules_;
};

struct AOTInductorModel {
  std::shared_ptr<Modules> kernels_;
  std::optional<std::string> cubin_dir_;
  int device_idx_ = 0;
  void run_impl(Tensor **inputs, Tensor **outputs, CUstream stream, void *executor);
};

#define RUN_MODEL                                                                                  \
  extern "C" int run(const char *folder, int count, Tensor *given, void *result, int bytes) try {  \
    Tensor *inputs[8], *output;                                                                    \
    for (int i = 0; i < count; ++i)                                                                \
      inputs[i] = given + i;                                                                       \
    AOTInductorModel model{std::make_shared<AOTInductorModelKernels>(), folder};                   \
    model.run_impl(inputs, &output, nullptr, nullptr);                                             \
    return cuMemcpyDtoH(result, output->address, bytes);                                           \
  } catch (const std::exception &error) {                                                          \
    return std::puts(error.what()), -1;                                                            \
  }
