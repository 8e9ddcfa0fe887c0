// Tensor maps that a kernel builds or changes itself.

#include "Async.h"

namespace tegula::sim {
namespace {

using enum Type;
using I = const Instruction &;
using U = uint64_t;

constexpr unsigned kMapBytes = 128;

// clang-format off
enum Field : uint32_t {
  Address, Rank, ElementType, Interleave, Swizzle, Atomicity, Fill, Box, Size, Stride, ElementStride
};
// clang-format on

/// A value that does not fit its field becomes one that the copy will refuse.
void replace(TensorMap &map, Field field, unsigned axis, U value) {
  // PTX numbers fp32 with flushing, fp64 and bf16 in another order than the driver does.
  constexpr uint8_t kDriverTypes[] = {0, 1, 2, 3, 4, 5, 6, 7, 10, 8, 9, 11, 12};
  uint8_t small = std::min<U>(value, 200);
  switch (field) {
  case Address:
    map.address = value;
    map.magic = TensorMap::kMagic;
    break;
  case Rank:
    map.rank = small + 1;
    break;
  case ElementType:
    map.dataType = value < std::size(kDriverTypes) ? kDriverTypes[value] : small;
    break;
  case Interleave:
    map.interleave = small;
    break;
  case Swizzle:
    map.swizzle = small;
    break;
  case Atomicity:
    map.atomicity = small;
    break;
  case Fill:
    map.oobFill = small;
    break;
  case Box:
    map.box[axis] = std::min<U>(value, UINT16_MAX);
    break;
  case Size:
    map.lastIndices[axis] = value - 1;
    break;
  case Stride:
    map.strides[axis] = value;
    break;
  case ElementStride:
    map.elementStrides[axis] = small;
    break;
  }
}

void runReplace(Warp &warp, I in, Mask mask) {
  for (unsigned lane : Lanes{mask}) {
    Place place = warp.locate(lane, in.space, warp.addressAt(&in.operands[0], lane), kMapBytes, 64);
    union {
      TensorMap map;
      std::byte bytes[kMapBytes];
    } copy;
    warp.load(lane, place, &copy, kMapBytes);
    replace(copy.map, Field(in.mode), in.count, warp.get(in.operands[2], lane));
    warp.store(lane, place, &copy, kMapBytes);
    if (Stamp change = warp.accessor(lane).stamp; place.space == Space::Global)
      warp.program->tensorMaps[place.address] = {change, change, {}};
  }
}

void runPublish(Warp &warp, I in, Mask mask) {
  // The lanes of the warp do this together.
  warp.synchronise(mask);
  unsigned lane = firstLane(mask);
  Place to = warp.locate(lane, Space::Global, warp.addressAt(&in.operands[0], lane), kMapBytes, 64);
  Place from =
      warp.locate(lane, Space::Shared, warp.addressAt(&in.operands[2], lane), kMapBytes, 64);
  std::byte bytes[kMapBytes];
  warp.load(lane, from, bytes, kMapBytes);
  warp.store(lane, to, bytes, kMapBytes);
  warp.program->tensorMaps[to.address] = {warp.accessor(lane).stamp, std::nullopt, {}};
  warp.synchronise(mask);
}

void decodeTensorMap(Decoder &d) {
  d->kind = Class::Fence;
  if (d.chooseOne({"replace", "cp_fenceproxy"})) {
    d.require(90);
    for (const char *modifier : {"global", "shared::cta", "tensormap::generic", "sync", "aligned"})
      d.expect(modifier);
    d.takeOrder(Order::Weak);
    d.address(Space::Global);
    d.address(Space::Shared);
    d.check(d.immediate() == kMapBytes, "a tensor map has 128 bytes");
    d->flow = Flow::Aligned;
    d->run = runPublish;
    return;
  }
  d.requireFamily({90, 100, 120});
  d.expect("tile");
  d.expect("b1024");
  d->mode = d.chooseOne({"global_address", "rank", "elemtype", "interleave_layout", "swizzle_mode",
                         "swizzle_atomicity", "fill_mode", "box_dim", "global_dim", "global_stride",
                         "element_stride"});
  d->space = d.address(d.takeSpace());
  U axis = d->mode >= Box ? d.immediate() : 0;
  d.check(axis < (d->mode == Stride ? 4 : 5), "there is no such axis");
  d->count = axis;
  d.source(d.takeType({d->mode == Address || d->mode == Stride ? B64 : B32}));
  d->kind = Class::Generic;
  d->run = runReplace;
}

} // namespace

void addTensorMapOpcodes(Opcodes &opcodes) { opcodes.insert({"tensormap", decodeTensorMap}); }

} // namespace tegula::sim
