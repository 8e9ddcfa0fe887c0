#pragma once

// What the tcgen05 instructions share.

#include "SharedMatrix.h"

namespace tegula::sim {

struct TensorAddress {
  /// From the two operands at `operands`. The top two bits, where CUTLASS keeps a byte's place, are
  /// not read.
  TensorAddress(const Warp &warp, const Operand *operands, unsigned thread)
      : lane(warp.addressAt(operands, thread) >> 16 & 0x3fff),
        column(uint16_t(warp.addressAt(operands, thread))) {}

  unsigned lane, column;
};

/// Some columns of 16 lanes, which must be allocated.
class Band {
public:
  Band(Warp &warp, const Accessor &by, Program &owner, unsigned lane, unsigned column,
       unsigned width);

  uint32_t *row(unsigned lane) const { return memory.at(firstLane + lane, column); }
  void read() const;
  void modify() const;
  void write(bool unchanged = false) const;

private:
  uint64_t shadowAddress() const;

  Warp &warp;
  Accessor by;
  TensorMemory &memory;
  unsigned firstLane, column, width;
};

/// One tcgen05.mma, cp or commit of a thread. They run in the order in which they were issued.
struct PipedOperation {
  PipedOperation(Warp &warp, unsigned lane);
  PipedOperation(const PipedOperation &) = delete;

  /// The programs whose memory it uses.
  Lanes ranks() const;
  SharedMatrix matrix(Operand descriptor, unsigned rank) const;
  [[noreturn]] void refuse(const std::string &message) const;

  Warp &warp;
  unsigned lane;
  Knowledge known;
  Accessor by;
};

void addTensorAddress(Decoder &decoder);
void decodeTensorProduct(Decoder &decoder);

} // namespace tegula::sim
