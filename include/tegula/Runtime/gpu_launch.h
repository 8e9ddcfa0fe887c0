/* Launches a GPU kernel as its metadata describes. This is C99, and needs the names of cuda.h.
 * Warm launches, the XLA handler and exported headers all use it. */
#ifndef TEGULA_RUNTIME_GPU_LAUNCH_H
#define TEGULA_RUNTIME_GPU_LAUNCH_H

#include <stdint.h>
#include <string.h>

/* `constant` if `slot` is negative. Otherwise an argument, sign-extended over `spare_bits`. */
typedef struct {
  int64_t constant, slot, spare_bits;
} TegulaNumber;

/* The first three are the driver's enumerations. Axes go from the innermost out, and strides count
 * elements. */
typedef struct {
  int64_t type, swizzle, fill, item_bytes, base_slot, rank;
  struct {
    TegulaNumber size, stride;
    int64_t box;
  } axes[5];
} TegulaMapRecipe;

/* `scratch_bytes` are for each program, and `cluster` has its blocks along each axis. */
typedef struct {
  int64_t slots, tensor_maps, scratch_bytes, has_fault_record;
  int64_t threads, shared_bytes, cooperative, cluster[3], dependent;
} TegulaLaunch;

static inline int64_t tegula_number(const TegulaNumber *number, const uint64_t *slots) {
  if (number->slot < 0)
    return number->constant;
  return (int64_t)(slots[number->slot] << number->spare_bits) >> number->spare_bits;
}

/* Drivers set bit 85 in the map of a small tensor that is not dense, and Blackwell then faults now
 * and then. It is cleared if the tensor spans under `small_bytes`. */
static inline CUresult tegula_encode_map(__typeof__(cuTensorMapEncodeTiled) *encode,
                                         int64_t small_bytes, const TegulaMapRecipe *recipe,
                                         const uint64_t *slots, CUtensorMap *map) {
  const int64_t piece = 16, most_elements = (int64_t)1 << 31, stride_limit = (int64_t)1 << 40;
  const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
  cuuint64_t sizes[5] = {0}, byte_strides[5] = {0};
  cuuint32_t box[5] = {0};
  uint64_t address = slots[recipe->base_slot];
  double spanned_bytes = (double)recipe->item_bytes; /* Sizes times strides may pass 64 bits. */
  int fits = 1, has_dense_rows = 1;
  for (int axis = 0; axis < recipe->rank; ++axis) {
    const int64_t size = tegula_number(&recipe->axes[axis].size, slots);
    /* The stride of an axis with one element is never used, and frameworks set it to anything. */
    int64_t stride = size > 1 ? tegula_number(&recipe->axes[axis].stride, slots) : 1;
    if (axis == 0) {
      has_dense_rows = stride == 1;
      stride = 1;
    }
    fits &= size >= 1 && size <= most_elements;
    fits &= stride >= 0 && stride < stride_limit / recipe->item_bytes;
    sizes[axis] = (cuuint64_t)size;
    byte_strides[axis] = size > 1 ? (cuuint64_t)stride * recipe->item_bytes : (cuuint64_t)piece;
    box[axis] = (cuuint32_t)recipe->axes[axis].box;
    spanned_bytes += ((double)size - 1) * (double)byte_strides[axis];
  }
  if (!fits) { /* The kernel finds that too, and never uses the map that it is given. */
    address = (uint64_t)piece;
    spanned_bytes = 0;
    for (int axis = 0; axis < recipe->rank; ++axis) {
      sizes[axis] = 1;
      byte_strides[axis] = (cuuint64_t)piece;
    }
  } else if (!has_dense_rows) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const CUresult status =
      encode(map, (CUtensorMapDataType)recipe->type, (cuuint32_t)recipe->rank,
             (void *)(uintptr_t)address, sizes, byte_strides + 1, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, (CUtensorMapSwizzle)recipe->swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, (CUtensorMapFloatOOBfill)recipe->fill);
  if (!status && spanned_bytes < (double)small_bytes)
    map->opaque[1] &= ~((cuuint64_t)1 << (85 - 64));
  return status;
}

/* Each argument fills the low bytes of a slot, and the rest is zero. `scratch` and `fault_record`
 * are passed only if the kernel takes them. */
static inline CUresult tegula_enqueue(__typeof__(cuLaunchKernelEx) *launch_kernel,
                                      CUfunction function, const TegulaLaunch *launch, unsigned x,
                                      unsigned y, unsigned z, CUstream stream, uint64_t *slots,
                                      CUtensorMap *maps, CUdeviceptr scratch,
                                      CUdeviceptr fault_record) {
  const size_t most_parameters = (size_t)(launch->slots + launch->tensor_maps) + 2;
  void **parameters = (void **)__builtin_alloca(most_parameters * sizeof(void *));
  void **next = parameters;
  for (int64_t i = 0; i < launch->slots; ++i)
    *next++ = &slots[i];
  for (int64_t i = 0; i < launch->tensor_maps; ++i)
    *next++ = &maps[i];
  if (launch->scratch_bytes)
    *next++ = &scratch;
  *next = launch->has_fault_record ? &fault_record : NULL;

  CUlaunchAttribute attributes[3];
  unsigned count = 0;
  if (launch->cooperative) {
    memset(&attributes[count], 0, sizeof *attributes);
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
    attributes[count++].value.cooperative = 1;
  }
  if (launch->cluster[0] * launch->cluster[1] * launch->cluster[2] != 1) {
    memset(&attributes[count], 0, sizeof *attributes);
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count].value.clusterDim.x = (unsigned)launch->cluster[0];
    attributes[count].value.clusterDim.y = (unsigned)launch->cluster[1];
    attributes[count++].value.clusterDim.z = (unsigned)launch->cluster[2];
  }
  if (launch->dependent) {
    memset(&attributes[count], 0, sizeof *attributes);
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  const uint64_t blocks[3] = {x * (uint64_t)launch->cluster[0], y * (uint64_t)launch->cluster[1],
                              z * (uint64_t)launch->cluster[2]};
  if ((blocks[0] | blocks[1] | blocks[2]) >> 32)
    return CUDA_ERROR_INVALID_VALUE;
  x = (unsigned)blocks[0], y = (unsigned)blocks[1], z = (unsigned)blocks[2];
  const unsigned threads = (unsigned)launch->threads, shared = (unsigned)launch->shared_bytes;
  const CUlaunchConfig config = {x, y, z, threads, 1, 1, shared, stream, attributes, count};
  return launch_kernel(&config, function, parameters, NULL);
}

#endif
