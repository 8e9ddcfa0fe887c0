#include "SharedMatrix.h"
#include "Fragments.h"

namespace tegula::sim {

void readChunk(Warp &warp, const Accessor &by, uint32_t address, Type type, uint8_t *out) {
  constexpr unsigned kChunk = SharedMatrix::kChunk;
  unsigned bits = type == Type::E2M1 ? 4 : type == Type::E2M3 || type == Type::E3M2 ? 6 : 8;
  Place place = warp.locate(by.thread == kNoActor ? 0 : by.thread % kLanes, Space::Shared, address,
                            kChunk, kChunk);
  warp.checkRead(by, place, 2 * bits);
  if (bits == 8)
    std::memcpy(out, place.bytes, kChunk);
  else
    expandChunk(place.bytes, bits, bits == 4 ? 2 : 0, out);
}

void SharedMatrix::read(Warp &warp, const Accessor &by, Type type, bool transposed, unsigned rows,
                        float *out, unsigned rowStep, unsigned depthStep) const {
  unsigned width = chunkWidth(type);
  auto readOne = [&](uint32_t address, float *to, unsigned step) {
    alignas(kChunk) uint8_t bytes[kChunk];
    readChunk(warp, by, address, type, bytes);
    float values[2 * kChunk];
    decodeElements(bytes, width, type, values);
    for (unsigned i = 0; i < width; ++i)
      to[i * step] = values[i];
  };
  if (transposed) {
    for (unsigned k = 0; k < 2 * width; ++k)
      for (unsigned chunk = 0; chunk < rows / width; ++chunk)
        readOne(alongRows(chunk, k), out + chunk * width * rowStep + k * depthStep, rowStep);
  } else {
    for (unsigned row = 0; row < rows; ++row)
      for (unsigned chunk = 0; chunk < 2; ++chunk)
        readOne(alongK(row, chunk), out + row * rowStep + chunk * width * depthStep, depthStep);
  }
}

} // namespace tegula::sim
