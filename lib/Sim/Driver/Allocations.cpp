#include "Machine.h"

#include <algorithm>
#include <cstring>

using namespace tegula::sim::driver;
using Kind = Region::Kind;

namespace {

Region &allocate(const char *name, Kind kind, size_t size) {
  Context &context = currentContext();
  forbidDuringCapture(name);
  return machine().memory.allocate(kind, size, context);
}

Region &startingAt(Address address, std::initializer_list<Kind> kinds,
                   Result otherwise = INVALID_VALUE) {
  Region *region = machine().memory.findLive(address);
  if (!region || region->address != address || !std::ranges::count(kinds, region->kind))
    fail(otherwise, "no live allocation of that kind starts at %#lx", address);
  return *region;
}

void releaseAt(Address address) {
  if (Region *region = machine().memory.findLive(address))
    machine().memory.release(*region);
}

/// Freeing waits for the work that may use the memory.
void release(const char *name, Address address, std::initializer_list<Kind> kinds,
             Result otherwise = INVALID_VALUE) {
  Context &context = currentContext();
  forbidDuringCapture(name);
  drainAll();
  context.checkUsable();
  machine().memory.release(startingAt(address, kinds, otherwise));
}

Address allocateInOrder(size_t size, Handle handle) {
  auto stream = streamOf(handle);
  if (!size)
    return 0;
  Region &region = machine().memory.allocate(Kind::Device, size, *stream->context);
  region.pooled = true;
  if (stream->capture) {
    // The graph owns the memory, and each replay gets it fresh.
    std::shared_ptr<void> owner(nullptr,
                                [address = region.address](void *) { releaseAt(address); });
    submit(*stream, [owner, address = region.address, size] {
      memset(machine().memory.covering(address, size).host, AddressSpace::kPoison, size);
    });
  }
  return region.address;
}

template <class T> void put(void *destination, T value) {
  memcpy(destination, &value, sizeof value);
}

/// By CUpointer_attribute. With no region, the defaults that cuPointerGetAttributes gives.
void describePointer(void *value, int attribute, Address address, const Region *region) {
  require(value, "a pointer argument is null");
  auto type = !region ? MemoryType{} : region->isHost() ? MemoryType::Host : MemoryType::Device;
  // clang-format off
  switch (attribute) {
  case 1: return put(value, region ? region->owner->handle : 0);
  case 2: return put(value, type);
  case 3: return put(value, region ? address : 0);
  case 4: return put(value, region && region->hostCanAddress() ? address : 0);
  case 7: return put(value, region ? region->id : 0);
  case 8: return put<unsigned>(value, region && region->kind == Kind::Managed);
  case 9: return put<int>(value, region ? region->owner->device.ordinal : -2);
  case 11: return put(value, region ? region->address : 0);
  case 12: return put(value, region ? region->size : 0);
  }
  // clang-format on
  fail(INVALID_VALUE, "the simulator lacks pointer attribute %d", attribute);
}

} // namespace

extern "C" {

Result cuMemGetInfo_v2(size_t *free, size_t *total) {
  return call([&] {
    deref(free) = machine().freeBytes(currentContext().device);
    deref(total) = machine().totalBytes();
  });
}

Result cuMemAlloc_v2(Address *address, size_t size) {
  return call([&] {
    deref(address);
    *address = allocate("cuMemAlloc", Kind::Device, size).address;
  });
}

Result cuMemAllocManaged(Address *address, size_t size, unsigned flags) {
  return call([&] {
    require(address && (flags == 1 || flags == 2),
            "the memory must attach globally or to the host");
    *address = allocate("cuMemAllocManaged", Kind::Managed, size).address;
  });
}

Result cuMemFree_v2(Address address) {
  return call([&] {
    if (address)
      release("cuMemFree", address, {Kind::Device, Kind::Managed});
  });
}

Result cuMemHostAlloc(void **host, size_t size, unsigned flags) {
  return call([&] {
    require(host && flags < 8, "unknown flags");
    Region &region = allocate("cuMemHostAlloc", Kind::Pinned, size);
    region.flags = flags;
    *host = region.host;
  });
}

Result cuMemAllocHost_v2(void **host, size_t size) { return cuMemHostAlloc(host, size, 0); }

Result cuMemFreeHost(void *host) {
  return call([&] { release("cuMemFreeHost", Address(host), {Kind::Pinned}); });
}

Result cuMemHostRegister_v2(void *host, size_t size, unsigned flags) {
  return call([&] {
    require(flags < 16, "unknown flags");
    Context &context = currentContext();
    forbidDuringCapture("cuMemHostRegister");
    machine().memory.registerHost(host, size, context).flags = flags;
  });
}

Result cuMemHostUnregister(void *host) {
  return call([&] {
    release("cuMemHostUnregister", Address(host), {Kind::Registered}, HOST_MEMORY_NOT_REGISTERED);
  });
}

Result cuMemHostGetDevicePointer_v2(Address *address, void *host, unsigned flags) {
  return call([&] {
    currentContext();
    require(!flags, "the flags must be zero");
    require(machine().memory.covering(Address(host), 1).hostCanAddress(), "it is not host memory");
    deref(address) = Address(host);
  });
}

Result cuMemHostGetFlags(unsigned *flags, void *host) {
  return call([&] {
    Region &region = machine().memory.covering(Address(host), 1);
    require(region.isHost(), "it is not pinned host memory");
    deref(flags) = region.flags;
  });
}

Result cuMemGetAddressRange_v2(Address *base, size_t *size, Address address) {
  return call([&] {
    currentContext();
    Region *region = machine().memory.findLive(address);
    require(region, "the address is in no allocation", NOT_FOUND);
    if (base)
      *base = region->address;
    if (size)
      *size = region->size;
  });
}

Result cuPointerGetAttribute(void *value, int attribute, Address address) {
  return call([&] {
    Region &region = machine().memory.covering(address, 1);
    require(attribute != 4 || region.hostCanAddress(), "the host cannot address this memory");
    describePointer(value, attribute, address, &region);
  });
}

Result cuPointerGetAttributes(unsigned count, int *attributes, void **values, Address address) {
  return call([&] {
    require(attributes && values, "a pointer argument is null");
    for (unsigned i = 0; i < count; ++i)
      describePointer(values[i], attributes[i], address, machine().memory.findLive(address));
  });
}

Result cuMemAllocAsync(Address *address, size_t size, Handle stream) {
  return call([&] {
    deref(address);
    *address = allocateInOrder(size, stream);
  });
}

Result cuMemAllocFromPoolAsync(Address *address, size_t size, Handle pool, Handle stream) {
  return call([&] {
    deref(address);
    machine().pools.get(pool);
    *address = allocateInOrder(size, stream);
  });
}

Result cuMemFreeAsync(Address address, Handle handle) {
  return call([&] {
    auto stream = streamOf(handle);
    if (!address)
      return;
    startingAt(address, {Kind::Device});
    if (!stream->capture) {
      // On destruction, so that the memory also goes when a fault cancels the work.
      std::shared_ptr<void> owner(nullptr, [address](void *) { releaseAt(address); });
      submit(*stream, [owner] {});
    }
  });
}

// Addresses are never reused, so a pool keeps nothing and its attributes change nothing.
Result cuMemPoolCreate(Handle *pool, const void *properties) {
  return call([&] {
    require(pool && properties, "a pointer argument is null");
    *pool = machine().pools.add(std::make_shared<Pool>());
  });
}

Result cuMemPoolSetAttribute(Handle pool, int, void *value) {
  return call([&] { require(machine().pools.get(pool) && value, "a pointer argument is null"); });
}

Result cuMemPoolDestroy(Handle pool) {
  return call([&] { machine().pools.remove(pool); });
}

Result cuIpcGetMemHandle(IpcHandle *handle, Address address) {
  return call([&] {
    currentContext();
    Region &region = machine().memory.covering(address, 1);
    require(region.kind == Kind::Device && !region.pooled, "only cuMemAlloc's memory is shared");
    deref(handle) = machine().memory.share(region);
  });
}

Result cuIpcOpenMemHandle_v2(Address *address, IpcHandle handle, unsigned flags) {
  return call([&] {
    require(address && flags == 1, "the flags must be CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS");
    *address = machine().memory.import(handle, currentContext()).address;
  });
}

Result cuIpcCloseMemHandle(Address address) {
  return call([&] {
    if (Region &region = startingAt(address, {Kind::Imported}); region.imports > 1)
      --region.imports;
    else
      release("cuIpcCloseMemHandle", address, {Kind::Imported});
  });
}
}
