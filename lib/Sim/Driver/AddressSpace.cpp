#include "AddressSpace.h"
#include "Machine.h"

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace tegula::sim::driver {
namespace {

constexpr uint64_t kAlignment = 256, kGap = 1ull << 32, kPoisonChunk = 16 << 20;
constexpr uint64_t kIpcMagic = 0x637049616c756754;
constexpr size_t kRememberedFrees = 4096;

std::byte *mapFile(int file, uint64_t size) {
  void *bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return bytes == MAP_FAILED ? nullptr : static_cast<std::byte *>(bytes);
}

/// A file in memory, and its bytes.
std::pair<int, std::byte *> createFile(uint64_t size) {
  int file = memfd_create("tegula-sim", MFD_CLOEXEC);
  if (file >= 0 && ftruncate(file, size) == 0)
    if (std::byte *bytes = mapFile(file, size))
      return {file, bytes};
  int error = errno;
  close(file);
  fail(OPERATING_SYSTEM, "cannot make a file in memory: %s", strerror(error));
}

/// Private views of one poisoned file, so that a large allocation costs only what is written to it.
std::byte *mapPoison(uint64_t size) {
  static const int poison = [] {
    auto [file, bytes] = createFile(kPoisonChunk);
    memset(bytes, AddressSpace::kPoison, kPoisonChunk);
    munmap(bytes, kPoisonChunk);
    return file;
  }();
  void *range = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (range == MAP_FAILED)
    return nullptr;
  auto *bytes = static_cast<std::byte *>(range);
  for (uint64_t done = 0; done < size; done += kPoisonChunk)
    if (mmap(bytes + done, std::min(kPoisonChunk, size - done), PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, poison, 0) == MAP_FAILED) {
      munmap(range, size);
      return nullptr;
    }
  return bytes;
}

void releaseBytes(Region &region) {
  if (region.mapped)
    munmap(region.host, region.size);
  else if (region.kind != Region::Kind::Registered)
    free(region.host);
}

} // namespace

Region &AddressSpace::add(Region::Kind kind, std::byte *host, uint64_t size, Context &owner) {
  Region region{kind, reinterpret_cast<Address>(host), size, host, &owner, ++count};
  if (!region.hostCanAddress()) {
    // Just under a multiple of 2^32: no better aligned than promised, and a lost carry shows.
    region.address = next - kAlignment;
    next += (size / kGap + 2) * kGap;
  }
  if (region.usesDeviceMemory())
    owner.device.usedBytes += size;
  return regions.insert_or_assign(region.address, region).first->second;
}

Region &AddressSpace::allocate(Region::Kind kind, uint64_t size, Context &owner) {
  require(size, "the size is zero");
  uint64_t available = machine().freeBytes(owner.device);
  if (kind == Region::Kind::Device && size > available)
    fail(OUT_OF_MEMORY, "%lu bytes were asked for, and %lu are free", size, available);
  require(size < (1ull << 40) && next < kLastAddress, "no address range is left", OUT_OF_MEMORY);
  bool mapped = size > 4 * kPoisonChunk;
  void *host = mapped ? mapPoison(size) : aligned_alloc(kAlignment, roundUp(size, kAlignment));
  require(host, "the host has no memory left for the simulator", OUT_OF_MEMORY);
  if (!mapped)
    memset(host, kPoison, size);
  Region &region = add(kind, static_cast<std::byte *>(host), size, owner);
  region.mapped = mapped;
  return region;
}

Region &AddressSpace::registerHost(void *host, uint64_t size, Context &owner) {
  auto address = reinterpret_cast<Address>(host);
  require(host && size && !isDeviceAddress(address | size), "this is no range of host memory");
  auto after = regions.lower_bound(address);
  require(!find(address) && (after == regions.end() || after->first >= address + size),
          "part of the range is already pinned", HOST_MEMORY_ALREADY_REGISTERED);
  return add(Region::Kind::Registered, static_cast<std::byte *>(host), size, owner);
}

void AddressSpace::release(Region &region) {
  releaseBytes(region);
  if (region.file >= 0)
    close(region.file);
  if (region.usesDeviceMemory())
    region.owner->device.usedBytes -= region.size;
  if (region.hostCanAddress()) {
    regions.erase(Address(region.address));
    return;
  }
  region.host = nullptr;
  region.owner = nullptr;
  freed.push_back(region.address);
  if (freed.size() > kRememberedFrees) {
    regions.erase(freed.front());
    freed.pop_front();
  }
}

void AddressSpace::releaseAll(const Context &owner) {
  std::vector<Address> owned;
  for (auto &[address, region] : regions)
    if (region.owner == &owner)
      owned.push_back(address);
  for (Address address : owned)
    release(regions.at(address));
}

IpcHandle AddressSpace::share(Region &region) {
  if (region.file < 0) {
    auto [file, bytes] = createFile(region.size);
    memcpy(bytes, region.host, region.size);
    releaseBytes(region);
    struct stat status{};
    fstat(file, &status);
    region.host = bytes;
    region.mapped = true;
    region.file = file;
    region.inode = status.st_ino;
  }
  return {kIpcMagic, uint64_t(getpid()), uint64_t(region.file), region.inode, region.size, {}};
}

Region &AddressSpace::import(const IpcHandle &handle, Context &owner) {
  require(handle.magic == kIpcMagic, "this is no IPC handle of the simulator", INVALID_HANDLE);
  require(handle.process != uint64_t(getpid()), "a process cannot open its own IPC handle",
          INVALID_CONTEXT);
  for (auto &[address, region] : regions)
    if (region.imports && region.inode == handle.inode && region.owner == &owner) {
      ++region.imports;
      return region;
    }
  auto path = "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
  // The exporter may have closed the file, and given its number to another.
  struct stat status{};
  bool same = stat(path.c_str(), &status) == 0 && status.st_ino == handle.inode &&
              uint64_t(status.st_size) == handle.size;
  require(same, "the exporting process has freed the memory, or has ended", INVALID_HANDLE);
  int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  std::byte *bytes = mapFile(file, handle.size);
  close(file);
  require(bytes, "cannot map the exporting process's memory", OPERATING_SYSTEM);
  Region &region = add(Region::Kind::Imported, bytes, handle.size, owner);
  region.mapped = true;
  region.inode = handle.inode;
  region.imports = 1;
  return region;
}

Region *AddressSpace::find(Address address) {
  auto after = regions.upper_bound(address);
  if (after == regions.begin())
    return nullptr;
  Region &region = std::prev(after)->second;
  return address - region.address < region.size ? &region : nullptr;
}

Region *AddressSpace::findLive(Address address) {
  Region *region = find(address);
  return region && region->host ? region : nullptr;
}

Region &AddressSpace::covering(Address address, uint64_t size) {
  Region *region = find(address);
  if (!region || !region->host)
    fail(INVALID_VALUE, "%#lx is in %s", address, region ? "freed memory" : "no allocation");
  if (size > region->size - (address - region->address))
    fail(INVALID_VALUE, "%lu bytes at offset %lu overrun an allocation of %lu bytes", size,
         address - region->address, region->size);
  return *region;
}

} // namespace tegula::sim::driver
