#include "Machine.h"

#include <cstdio>
#include <cstring>

using namespace tegula::sim::driver;

namespace {

constexpr int kLastAttribute = 148;

/// By CUdevice_attribute. What the simulator lacks, such as textures, has a limit of zero.
int attributeOf(int attribute, const Device &device, const Chip &chip) {
  // clang-format off
  switch (attribute) {
  case 1: return Chip::kMaxThreadsPerBlock;
  case 2: case 3: case 4: return Chip::kMaxBlock[attribute - 2];
  case 5: case 6: case 7: return Chip::kMaxGrid[attribute - 5];
  case 8: return Chip::kDefaultShared;
  case 9: return 64 << 10;                // TOTAL_CONSTANT_MEMORY
  case 10: return 32;                     // WARP_SIZE
  case 11: return 0x7fffffff;             // MAX_PITCH
  case 12: case 82: return Chip::kRegisters;
  case 13: return chip.clockKHz;
  case 16: return chip.multiprocessors;
  case 33: return device.ordinal + 1;     // PCI_BUS_ID
  case 36: return chip.memoryClockKHz;
  case 37: return chip.memoryBusBits;
  case 38: return chip.l2Bytes;
  case 39: return chip.threadsPerMultiprocessor;
  case 40: return 3;                      // ASYNC_ENGINE_COUNT
  case 75: return chip.sm / 10;
  case 76: return chip.sm % 10;
  case 81: return chip.sharedPerMultiprocessor;
  case 87: return chip.singleToDoubleRatio;
  case 97: return chip.maxSharedPerBlock();
  case 106: return chip.blocksPerMultiprocessor;
  case 111: return Chip::kReservedShared;
  case 120: return chip.sm >= 90;         // CLUSTER_LAUNCH
  case 127: return chip.sm >= 90;         // TENSOR_MAP_ACCESS_SUPPORTED
  case 15:  // GPU_OVERLAP
  case 19:  // CAN_MAP_HOST_MEMORY
  case 31:  // CONCURRENT_KERNELS
  case 41:  // UNIFIED_ADDRESSING
  case 78:  // STREAM_PRIORITIES_SUPPORTED
  case 79:  // GLOBAL_L1_CACHE_SUPPORTED
  case 80:  // LOCAL_L1_CACHE_SUPPORTED
  case 83:  // MANAGED_MEMORY
  case 89:  // CONCURRENT_MANAGED_ACCESS
  case 91:  // CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
  case 95:  // COOPERATIVE_LAUNCH
  case 99:  // HOST_REGISTER_SUPPORTED
  case 113: // READ_ONLY_HOST_REGISTER_SUPPORTED
  case 115: // MEMORY_POOLS_SUPPORTED
    return 1;
  }
  // clang-format on
  require(attribute > 0 && attribute <= kLastAttribute, "unknown device attribute");
  return 0;
}

} // namespace

extern "C" {

Result cuInit(unsigned flags) {
  auto initialize = [&] {
    require(!flags, "the flags must be zero");
    if (!machine().badSetting.empty()) {
      fprintf(stderr, "tegula simulator: %s\n", machine().badSetting.c_str());
      fail(NO_DEVICE, "%s", machine().badSetting.c_str());
    }
    require(machine().deviceCount, "the simulator was given no devices", NO_DEVICE);
    machine().initialized = true;
  };
  return call(initialize, false);
}

Result cuDriverGetVersion(int *version) {
  return call([&] { deref(version) = kDriverVersion; }, false);
}

Result cuDeviceGetCount(int *count) {
  return call([&] { deref(count) = machine().deviceCount; });
}

Result cuDeviceGet(int *device, int ordinal) {
  return call([&] { deref(device) = machine().device(ordinal).ordinal; });
}

Result cuDeviceGetName(char *name, int length, int device) {
  return call([&] {
    machine().device(device);
    require(name && length > 0, "there is no room for the name");
    snprintf(name, length, "%s", machine().chip->name);
  });
}

Result cuDeviceGetUuid_v2(std::array<char, 16> *uuid, int device) {
  return call([&] {
    memcpy(deref(uuid).data(), "tegula-simulated", 16);
    uuid->back() = char(machine().device(device).ordinal);
  });
}

Result cuDeviceGetUuid(std::array<char, 16> *uuid, int device) {
  return cuDeviceGetUuid_v2(uuid, device);
}

Result cuDeviceGetPCIBusId(char *text, int length, int device) {
  return call([&] {
    require(text && length > 0, "there is no room for the identifier");
    snprintf(text, length, "0000:%02x:00.0", machine().device(device).ordinal + 1);
  });
}

Result cuDeviceTotalMem_v2(size_t *bytes, int device) {
  return call([&] {
    machine().device(device);
    deref(bytes) = machine().totalBytes();
  });
}

Result cuDeviceGetAttribute(int *value, int attribute, int device) {
  return call(
      [&] { deref(value) = attributeOf(attribute, machine().device(device), *machine().chip); });
}

Result cuDeviceCanAccessPeer(int *can, int device, int peer) {
  return call([&] { deref(can) = &machine().device(device) != &machine().device(peer); });
}

// With no profiler attached, these do nothing on hardware either.
Result cuProfilerStart() {
  return call([] { currentContext(); });
}

Result cuProfilerStop() {
  return call([] { currentContext(); });
}
}
