// Copies and fills, with the synchronisation that the driver's manual gives each kind.

#include "Machine.h"

#include <cstring>

using namespace tegula::sim::driver;

namespace {

/// Pageable sources up to this size are staged. Larger ones make the host wait, as they may.
constexpr size_t kStagingBytes = 1 << 20;

/// One side of a copy.
struct Side {
  Address address;
  MemoryType type;
  size_t pitch = 0;

  bool isPageable() const {
    return type != MemoryType::Device && !AddressSpace::isDeviceAddress(address) &&
           !machine().memory.findLive(address);
  }

  bool isDevice() const { return AddressSpace::isDeviceAddress(address); }

  /// Looked up again when the copy runs: by then the memory may be gone.
  std::byte *bytes(size_t width, size_t height) const {
    require(address, "the address is null");
    require(type != MemoryType::Host || !isDevice(), "a device address was given for the host");
    if (isPageable())
      return reinterpret_cast<std::byte *>(address);
    Region &region = machine().memory.covering(address, (height - 1) * pitch + width);
    return region.host + (address - region.address);
  }
};

Side host(const void *pointer) { return {Address(pointer), MemoryType::Host}; }
Side device(Address address) { return {address, MemoryType::Device}; }
Side unified(Address address) { return {address, MemoryType::Unified}; }

void copyRows(std::byte *to, size_t toPitch, const std::byte *from, size_t fromPitch, size_t width,
              size_t height) {
  for (size_t row = 0; row < height; ++row)
    memmove(to + row * toPitch, from + row * fromPitch, width);
}

enum class Timing { Blocking, Async };

void copy(Side to, Side from, size_t width, size_t height, Handle handle, Timing timing) {
  auto stream = streamOf(handle);
  if (!width || !height)
    return;
  to.bytes(width, height);
  const std::byte *source = from.bytes(width, height);
  Action action = [=] {
    copyRows(to.bytes(width, height), to.pitch, from.bytes(width, height), from.pitch, width,
             height);
  };
  bool waits = timing == Timing::Blocking ? !(to.isDevice() && from.isDevice())
                                          : to.isPageable() || from.isPageable();
  if (timing == Timing::Async && stream->capture) {
    waits = false;
  } else if (timing == Timing::Async && from.isPageable() && to.isDevice() &&
             width * height <= kStagingBytes) {
    std::vector<std::byte> staged(width * height);
    copyRows(staged.data(), width, source, from.pitch, width, height);
    action = [=, staged = std::move(staged)] {
      copyRows(to.bytes(width, height), to.pitch, staged.data(), width, width, height);
    };
    waits = false;
  }
  submit(*stream, std::move(action));
  if (waits)
    finish(*stream);
}

Result copyNow(Side to, Side from, size_t size) {
  return call([&] { copy(to, from, size, 1, kLegacyStream, Timing::Blocking); });
}

Result copyLater(Side to, Side from, size_t size, Handle stream) {
  return call([&] { copy(to, from, size, 1, stream, Timing::Async); });
}

/// CUDA_MEMCPY2D.
struct Copy2D {
  struct Place {
    size_t x, y;
    MemoryType type;
    const void *host;
    Address device;
    void *array;
    size_t pitch;

    Side side(size_t width) const {
      require(type == MemoryType::Host || type == MemoryType::Device || type == MemoryType::Unified,
              "the simulator copies host, device and unified memory only");
      require(pitch >= x + width, "the pitch is less than the width");
      require(pitch <= 0x7fffffff, "the pitch is over the device's maximum");
      return {(type == MemoryType::Host ? Address(host) : device) + y * pitch + x, type, pitch};
    }
  } from, to;
  size_t width, height;
};

Result copy2D(const Copy2D *given, Handle stream, Timing timing) {
  return call([&] {
    auto &[from, to, width, height] = deref(given);
    require(height <= 0xffffffff, "there are too many rows");
    copy(to.side(width), from.side(width), width, height, stream, timing);
  });
}

template <class T> Result fill(Address address, T value, size_t count, Handle handle) {
  return call([&] {
    auto stream = streamOf(handle);
    if (!count)
      return;
    require(address % sizeof(T) == 0, "the address is not aligned to the element");
    require(count <= SIZE_MAX / sizeof(T), "the count is too large");
    auto locate = [=] {
      return reinterpret_cast<T *>(device(address).bytes(count * sizeof(T), 1));
    };
    locate();
    submit(*stream, [=] { std::fill_n(locate(), count, value); });
  });
}

} // namespace

extern "C" {

Result cuMemcpy(Address to, Address from, size_t size) {
  return copyNow(unified(to), unified(from), size);
}
Result cuMemcpyHtoD_v2(Address to, const void *from, size_t size) {
  return copyNow(device(to), host(from), size);
}
Result cuMemcpyDtoH_v2(void *to, Address from, size_t size) {
  return copyNow(host(to), device(from), size);
}
Result cuMemcpyDtoD_v2(Address to, Address from, size_t size) {
  return copyNow(device(to), device(from), size);
}
Result cuMemcpyPeer(Address to, Handle, Address from, Handle, size_t size) {
  return copyNow(device(to), device(from), size);
}
Result cuMemcpy2D_v2(const Copy2D *copy) { return copy2D(copy, kLegacyStream, Timing::Blocking); }

Result cuMemcpyAsync(Address to, Address from, size_t size, Handle stream) {
  return copyLater(unified(to), unified(from), size, stream);
}
Result cuMemcpyHtoDAsync_v2(Address to, const void *from, size_t size, Handle stream) {
  return copyLater(device(to), host(from), size, stream);
}
Result cuMemcpyDtoHAsync_v2(void *to, Address from, size_t size, Handle stream) {
  return copyLater(host(to), device(from), size, stream);
}
Result cuMemcpyDtoDAsync_v2(Address to, Address from, size_t size, Handle stream) {
  return copyLater(device(to), device(from), size, stream);
}
Result cuMemcpyPeerAsync(Address to, Handle, Address from, Handle, size_t size, Handle stream) {
  return copyLater(device(to), device(from), size, stream);
}
Result cuMemcpy2DAsync_v2(const Copy2D *copy, Handle stream) {
  return copy2D(copy, stream, Timing::Async);
}

Result cuMemsetD8_v2(Address to, uint8_t value, size_t count) {
  return fill(to, value, count, kLegacyStream);
}
Result cuMemsetD16_v2(Address to, uint16_t value, size_t count) {
  return fill(to, value, count, kLegacyStream);
}
Result cuMemsetD32_v2(Address to, uint32_t value, size_t count) {
  return fill(to, value, count, kLegacyStream);
}
Result cuMemsetD8Async(Address to, uint8_t value, size_t count, Handle stream) {
  return fill(to, value, count, stream);
}
Result cuMemsetD16Async(Address to, uint16_t value, size_t count, Handle stream) {
  return fill(to, value, count, stream);
}
Result cuMemsetD32Async(Address to, uint32_t value, size_t count, Handle stream) {
  return fill(to, value, count, stream);
}
}
