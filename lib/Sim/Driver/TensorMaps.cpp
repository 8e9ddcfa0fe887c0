// Encoding tensor maps, with each requirement that the driver's manual lists.

#include "Machine.h"

#include <cstring>

using namespace tegula::sim;
using namespace tegula::sim::driver;

namespace {

/// By CUtensorMapDataType, as they lie in shared memory. The last three are packed, and two padded.
constexpr unsigned kElementBits[] = {8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 8, 8};
constexpr unsigned kFirstFloatType = 6, kFirstPackedType = 13, kInterleave32 = 2, kSwizzle32 = 1,
                   kSwizzle128 = 3, kLastSwizzle = 6;

void checkAddress(Address address, unsigned interleave) {
  unsigned alignment = interleave == kInterleave32 ? 32 : 16;
  if (!address || address % alignment)
    fail(INVALID_VALUE, "the tensor's address %#lx must be a non-zero multiple of %u", address,
         alignment);
}

} // namespace

extern "C" {

Result cuTensorMapEncodeTiled(void *out, unsigned type, uint32_t rank, Address address,
                              const uint64_t *sizes, const uint64_t *strides, const uint32_t *box,
                              const uint32_t *elementStrides, unsigned interleave, unsigned swizzle,
                              unsigned l2Promotion, unsigned fill) {
  return call([&] {
    currentContext();
    require(machine().chip->sm >= 90, "tensor maps need sm_90 or later", NOT_SUPPORTED);
    // The manual asks for 64-byte alignment here, but cuda-python's own CUtensorMap lacks it.
    require(out, "a pointer argument is null");
    bool blackwell = machine().chip->sm >= 100, padded = type > kFirstPackedType;
    require(type < (blackwell ? std::size(kElementBits) : kFirstPackedType),
            "the device lacks this data type");
    require(interleave <= kInterleave32 && swizzle <= (blackwell ? kLastSwizzle : kSwizzle128) &&
                l2Promotion <= 3 && fill <= 1,
            "unknown interleave, swizzle, L2 promotion or fill");
    require(rank >= (interleave ? 3 : 1) && rank <= 5,
            "the rank must be from 1 to 5, and at least 3 when interleaved");
    require(sizes && (strides || rank == 1) && box && elementStrides, "a pointer argument is null");
    require(!fill || (type >= kFirstFloatType && type < kFirstPackedType),
            "only float types can be filled with NaN");
    require(interleave != kInterleave32 || swizzle == kSwizzle32,
            "a 32-byte interleave needs the 32-byte swizzle");
    checkAddress(address, interleave);

    require(!padded || (address % 32 == 0 && sizes[0] % 128 == 0 && box[0] == 128 &&
                        (!swizzle || swizzle >= kSwizzle128)),
            "a padded type needs a 32-byte aligned address, rows of a multiple of 128 elements, a "
            "box of 128, and a swizzle of 128 bytes or none");
    require(type != kFirstPackedType || sizes[0] % 2 == 0, "4-bit rows must fill whole bytes");

    TensorMap map{};
    map.atomicity = swizzle > kSwizzle128 ? swizzle - kSwizzle128 : 0;
    swizzle -= map.atomicity;
    for (unsigned axis = 0; axis < rank; ++axis) {
      if (!sizes[axis] || sizes[axis] > 1ull << 32)
        fail(INVALID_VALUE, "globalDim[%u] is %lu, but must be from 1 to 2^32", axis, sizes[axis]);
      if (!box[axis] || box[axis] > 256)
        fail(INVALID_VALUE, "boxDim[%u] is %u, but must be from 1 to 256", axis, box[axis]);
      if (!elementStrides[axis] || elementStrides[axis] > 8)
        fail(INVALID_VALUE, "elementStrides[%u] must be from 1 to 8", axis);
      map.lastIndices[axis] = sizes[axis] - 1;
      map.box[axis] = box[axis];
      map.elementStrides[axis] = axis || interleave ? elementStrides[axis] : 1;
    }
    unsigned unit = interleave == kInterleave32 || padded ? 32 : 16;
    for (unsigned axis = 0; axis + 1 < rank; ++axis) {
      if (strides[axis] % unit || strides[axis] >= 1ull << 40)
        fail(INVALID_VALUE, "globalStrides[%u] is %lu, but must be a multiple of %u under 2^40",
             axis, strides[axis], unit);
      map.strides[axis] = strides[axis];
    }
    unsigned rowBytes = box[0] * kElementBits[type] / 8;
    if (!interleave && rowBytes % 16)
      fail(INVALID_VALUE, "a row of the box has %u bytes, which is no multiple of 16", rowBytes);
    if (!interleave && swizzle && rowBytes > 16u << swizzle)
      fail(INVALID_VALUE, "a row of the box has %u bytes, more than the swizzle's %u", rowBytes,
           16u << swizzle);

    map.address = address;
    map.rank = rank;
    map.dataType = type;
    map.interleave = interleave;
    map.swizzle = swizzle;
    map.oobFill = fill;
    map.magic = TensorMap::kMagic;
    memset(out, 0, 128);
    memcpy(out, &map, sizeof map);
  });
}

Result cuTensorMapReplaceAddress(TensorMap *map, Address address) {
  return call([&] {
    currentContext();
    require(deref(map).magic == TensorMap::kMagic, "this is not an encoded tensor map");
    checkAddress(address, map->interleave);
    map->address = address;
  });
}
}
