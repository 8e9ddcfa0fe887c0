#pragma once

#include "Errors.h"

#include <deque>
#include <map>

namespace tegula::sim::driver {

struct Context;

struct Region {
  enum class Kind { Device, Variable, Imported, Managed, Pinned, Registered };

  Kind kind;
  Address address;
  uint64_t size;
  std::byte *host; ///< Null once freed.
  Context *owner;
  uint64_t id;
  unsigned flags = 0;   ///< As given when pinning or registering.
  bool mapped = false;  ///< Whether `host` came from mmap.
  bool pooled = false;  ///< From the stream-ordered allocator.
  int file = -1;        ///< Backs the bytes once another process may see them.
  uint64_t inode = 0;   ///< Of that file.
  unsigned imports = 0; ///< How often this process has opened it.

  bool isHost() const { return kind == Kind::Pinned || kind == Kind::Registered; }
  bool hostCanAddress() const { return isHost() || kind == Kind::Managed; }
  bool usesDeviceMemory() const { return kind == Kind::Device || kind == Kind::Variable; }
};

/// The opaque 64 bytes of a CUipcMemHandle.
struct IpcHandle {
  uint64_t magic, process, file, inode, size, unused[3];
};

/// Unified addressing: every allocation of every device, and the host memory that devices can
/// reach.
///
/// Device addresses lie above anything that the host can map, 4 GiB or more apart, and are never
/// reused. So a host pointer, an overrun and a stale pointer all miss every live allocation.
class AddressSpace {
public:
  /// Fresh memory holds 0xFF bytes: NaN in every float type.
  static constexpr int kPoison = 0xFF;

  Region &allocate(Region::Kind kind, uint64_t size, Context &owner);
  Region &registerHost(void *host, uint64_t size, Context &owner);
  void release(Region &region);
  void releaseAll(const Context &owner);

  IpcHandle share(Region &region);
  Region &import(const IpcHandle &handle, Context &owner);

  /// The region, live or lately freed, that holds `address`.
  Region *find(Address address);
  Region *findLive(Address address);
  /// The live region that holds the whole range.
  Region &covering(Address address, uint64_t size);
  static bool isDeviceAddress(Address address) { return address >= kFirstAddress / 2; }

private:
  static constexpr Address kFirstAddress = 1ull << 50, kLastAddress = 1ull << 62;
  Region &add(Region::Kind kind, std::byte *host, uint64_t size, Context &owner);

  std::map<Address, Region> regions;
  std::deque<Address> freed;
  Address next = kFirstAddress;
  uint64_t count = 0;
};

} // namespace tegula::sim::driver
