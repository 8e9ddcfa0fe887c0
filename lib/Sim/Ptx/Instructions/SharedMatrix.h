#pragma once

// Matrices in shared memory, as the descriptors of wgmma and tcgen05 describe them.

#include "Async.h"

namespace tegula::sim {

struct SharedMatrix {
  static constexpr unsigned kChunk = 16;

  /// From a descriptor, for the shared memory of `rank`.
  SharedMatrix(uint64_t bits, unsigned rank)
      : start(inRank((bits & 0x3fff) << 4, rank)), leading((bits >> 16 & 0x3fff) << 4),
        stride((bits >> 32 & 0x3fff) << 4), firstRow(bits >> 49 & 7), inPairs(bits >> 61 == 1),
        span(inPairs      ? 128
             : bits >> 62 ? 256 >> (bits >> 62)
                          : kChunk) {}

  /// The manual's canonical layouts, in chunks of 16 bytes. This one has K within a chunk.
  uint32_t alongK(unsigned row, unsigned chunk) const {
    return place(row / 8 * stride + row % 8 * span + chunk * (span == kChunk ? leading : kChunk));
  }
  /// And this one has M or N within a chunk.
  uint32_t alongRows(unsigned chunk, unsigned k) const {
    if (span == kChunk)
      return place(chunk * stride + k / 8 * leading + k % 8 * kChunk);
    unsigned deep = inPairs ? 4 : 8;
    return place(chunk * kChunk / span * leading + chunk * kChunk % span + k / deep * stride +
                 k % deep * span);
  }
  uint32_t place(uint32_t offset) const {
    return inPairs ? swizzleInPairs(start + offset) : swizzle(start + offset, span, firstRow);
  }

  /// Reads `rows` by K elements; element (row, k) goes to out[row * rowStep + k * depthStep].
  void read(Warp &warp, const Accessor &by, Type type, bool transposed, unsigned rows, float *out,
            unsigned rowStep, unsigned depthStep) const;

  uint32_t start, leading, stride, firstRow;
  bool inPairs;
  uint32_t span;
};

/// Copies a chunk of `type` to `out`. Elements of 4 and 6 bits that are padded get a byte each.
void readChunk(Warp &warp, const Accessor &by, uint32_t address, Type type, uint8_t *out);

} // namespace tegula::sim
