// Functions: their attributes, their occupancy, and launching them.

#include "Interrupts.h"
#include "Machine.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

using namespace tegula::sim;
using namespace tegula::sim::driver;

namespace {

using Sizes = std::array<uint32_t, 3>;

uint64_t product(Sizes sizes) { return uint64_t(sizes[0]) * sizes[1] * sizes[2]; }

const std::shared_ptr<Function> &functionOf(Handle handle) {
  currentContext();
  return machine().functions.get(handle);
}

/// PTX has no register allocation. Without `.maxnreg`, assume a count that never limits occupancy.
int registersOf(const KernelInfo &kernel) { return kernel.maxRegisters ? kernel.maxRegisters : 32; }

/// Registers go to warps in units of 256, from four equal files.
int warpsThatFitRegisters(const KernelInfo &kernel) {
  return Chip::kRegisters / 4 / roundUp(32 * registersOf(kernel), 256) * 4;
}

int maxThreadsOf(const KernelInfo &kernel) {
  int declared = kernel.maxThreads ? kernel.maxThreads : Chip::kMaxThreadsPerBlock;
  return std::min({declared, Chip::kMaxThreadsPerBlock, 32 * warpsThatFitRegisters(kernel)});
}

int residentBlocks(const Function &function, int threads, size_t dynamicShared) {
  require(threads > 0, "a block must have threads");
  const KernelInfo &kernel = function.info();
  if (threads > Chip::kMaxThreadsPerBlock || dynamicShared > size_t(function.maxDynamicShared))
    return 0;
  const Chip &chip = *machine().chip;
  int warps = (threads + 31) / 32;
  int shared = roundUp(kernel.staticSharedBytes + dynamicShared + Chip::kReservedShared, 128);
  return std::min({chip.blocksPerMultiprocessor, chip.threadsPerMultiprocessor / 32 / warps,
                   warpsThatFitRegisters(kernel) / warps, chip.sharedPerMultiprocessor / shared});
}

/// A cluster lies within one group of multiprocessors. Groups have about 16, in pairs.
uint64_t residentClusters(int blocksEach, unsigned size) {
  unsigned group = size <= 2 ? 2 : 16;
  return uint64_t(blocksEach) * (machine().chip->multiprocessors / group) * (group / size);
}

unsigned largestCluster(const Function &function) {
  int sm = machine().chip->sm;
  unsigned most = sm < 90 ? 1 : function.allowsLargeClusters && sm < 120 ? 16 : 8;
  return function.info().maxClusterSize ? std::min(most, function.info().maxClusterSize) : most;
}

std::optional<Sizes> requiredCluster(const Function &function) {
  return product(function.cluster) ? function.cluster : function.info().exactCluster;
}

/// The launch's cluster, or else the function's own.
std::optional<Sizes> chooseCluster(const Function &function, std::optional<Sizes> asked,
                                   Sizes grid) {
  std::optional<Sizes> required = requiredCluster(function), cluster = asked ? asked : required;
  require(cluster || !function.info().needsCluster,
          "the kernel has .explicitcluster, and the launch names no cluster", INVALID_CLUSTER_SIZE);
  if (!cluster)
    return std::nullopt;
  auto [x, y, z] = *cluster;
  for (int axis = 0; axis < 3; ++axis)
    if (!(*cluster)[axis] || grid[axis] % (*cluster)[axis])
      fail(INVALID_VALUE, "axis %d of the grid is %u, which clusters of %u do not divide", axis,
           grid[axis], (*cluster)[axis]);
  if (required && required != cluster)
    fail(INVALID_CLUSTER_SIZE,
         "the launch asks for clusters of %u x %u x %u, and the kernel needs %u x %u x %u", x, y, z,
         (*required)[0], (*required)[1], (*required)[2]);
  if (product(*cluster) > largestCluster(function))
    fail(machine().chip->sm < 90 ? NOT_SUPPORTED : INVALID_CLUSTER_SIZE,
         "the launch asks for %u x %u x %u blocks in a cluster, and the limit is %u", x, y, z,
         largestCluster(function));
  return cluster;
}

void validate(const Function &function, const Launch &launch) {
  const KernelInfo &kernel = function.info();
  const Chip &chip = *machine().chip;
  const LoadedModule &module = *function.module;
  if (!runsOn(module.targetSm, module.targetSuffix, chip.sm))
    fail(NO_BINARY_FOR_GPU, "%s is for sm_%d, but the simulator is now sm_%d", kernel.name.c_str(),
         module.targetSm, chip.sm);
  for (int axis = 0; axis < 3; ++axis) {
    if (!launch.grid[axis] || launch.grid[axis] > Chip::kMaxGrid[axis])
      fail(INVALID_VALUE, "axis %d of the grid must be from 1 to %u", axis, Chip::kMaxGrid[axis]);
    if (!launch.block[axis] || launch.block[axis] > Chip::kMaxBlock[axis])
      fail(INVALID_VALUE, "axis %d of the block must be from 1 to %u", axis, Chip::kMaxBlock[axis]);
  }
  int threads = product(launch.block);
  if (threads > Chip::kMaxThreadsPerBlock ||
      (kernel.maxThreads && threads > int(kernel.maxThreads)))
    fail(INVALID_VALUE, "a block has %d threads, and the limit is %d", threads,
         maxThreadsOf(kernel));
  require(!kernel.exactBlock || *kernel.exactBlock == launch.block,
          "the block differs from the kernel's .reqntid");
  require(threads <= maxThreadsOf(kernel), "a block needs more registers than there are",
          LAUNCH_OUT_OF_RESOURCES);
  int room =
      std::min<int>(function.maxDynamicShared, chip.maxSharedPerBlock() - kernel.staticSharedBytes);
  if (int64_t(launch.dynamicSharedBytes) > room)
    fail(INVALID_VALUE, "%u bytes of dynamic shared memory are over the function's limit of %d",
         launch.dynamicSharedBytes, room);
}

/// From `kernelParams`, or from the buffer that `extra` describes.
std::vector<std::byte> packParameters(const KernelInfo &kernel, void **values, void **extra) {
  size_t size = 0;
  for (auto [offset, bytes] : kernel.parameters)
    size = std::max<size_t>(size, offset + bytes);
  std::vector<std::byte> packed(size);
  require(!values || !extra, "both kernelParams and extra were given");
  require(values || extra || !size, "the kernel has parameters, but none were given");
  if (values) {
    for (auto [offset, bytes] : kernel.parameters)
      memcpy(&packed[offset], &deref(static_cast<std::byte *>(*values++)), bytes);
  } else if (extra && size) {
    std::array<void *, 3> found{}; // By key: 1 for the buffer, 2 for its size.
    for (; *extra; extra += 2) {
      auto key = reinterpret_cast<uintptr_t>(extra[0]);
      require(key < found.size(), "unknown key in extra");
      found[key] = extra[1];
    }
    require(found[1] && found[2], "extra lacks the buffer or its size");
    if (size_t given = *static_cast<size_t *>(found[2]); given != size)
      fail(given < size ? INVALID_VALUE : LAUNCH_OUT_OF_RESOURCES,
           "the kernel has %zu bytes of parameters, but %zu were given", size, given);
    memcpy(packed.data(), found[1], size);
  }
  return packed;
}

Result codeOf(Fault::Kind kind) {
  // clang-format off
  switch (kind) {
  case Fault::Kind::IllegalAddress: return ILLEGAL_ADDRESS;
  case Fault::Kind::Misaligned: return MISALIGNED_ADDRESS;
  case Fault::Kind::IllegalInstruction: return ILLEGAL_INSTRUCTION;
  case Fault::Kind::Assert: return ASSERT;
  case Fault::Kind::Deadlock: return LAUNCH_TIMEOUT;
  default: return LAUNCH_FAILED;
  }
  // clang-format on
}

void record(const KernelInfo &kernel, const Launch &launch, std::string counters) {
  char shape[256];
  snprintf(
      shape, sizeof shape,
      R"("grid":[%u,%u,%u],"block":[%u,%u,%u],"cluster":[%u,%u,%u],"shared":%u,"cooperative":%s,"dependent":%s)",
      launch.grid[0], launch.grid[1], launch.grid[2], launch.block[0], launch.block[1],
      launch.block[2], launch.cluster[0], launch.cluster[1], launch.cluster[2],
      kernel.staticSharedBytes + launch.dynamicSharedBytes, launch.cooperative ? "true" : "false",
      launch.dependent ? "true" : "false");
  std::ranges::replace(counters, '\n', ' ');
  // A PTX identifier needs no escaping.
  machine().launchRecords += R"({"kernel":")" + kernel.name + "\"," + shape + R"(,"counters":)" +
                             (counters.empty() ? "null" : counters) + "}\n";
}

void run(const Function &function, const Launch &launch) {
  require(function.context->active && function.context->id == function.module->contextId,
          "a graph outlived the context of its kernels", CONTEXT_IS_DESTROYED);
  InterruptWatch::begin();
  LaunchResult result = function.module->code->run(function.index, launch, function.module->memory);
  if (!result.printed.empty()) {
    fwrite(result.printed.data(), 1, result.printed.size(), stdout);
    fflush(stdout);
  }
  if (interruptRequested)
    return;
  if (result.fault) {
    fputs(result.fault->printed.c_str(), stderr);
    throw Failure{codeOf(result.fault->kind), std::move(result.fault->report)};
  }
  if (machine().recording)
    record(function.info(), launch, std::move(result.counters));
}

struct Attributes {
  bool cooperative = false, dependent = false;
  std::optional<Sizes> cluster = {};
};

void launch(Handle handle, Sizes grid, Sizes block, unsigned shared, Handle streamHandle,
            void **values, void **extra, const Attributes &attributes) {
  auto function = functionOf(handle);
  auto stream = streamOf(streamHandle);
  require(function->context == stream->context,
          "the function and the stream are of different contexts", INVALID_HANDLE);
  Launch launch;
  launch.grid = grid;
  launch.block = block;
  launch.dynamicSharedBytes = shared;
  launch.cooperative = attributes.cooperative;
  launch.dependent = attributes.dependent;
  launch.checkGlobalRaces = machine().checkGlobalRaces;
  launch.schedule = machine().schedule;
  launch.sm = machine().chip->sm;
  launch.multiprocessors = machine().chip->multiprocessors;
  validate(*function, launch);
  if (auto cluster = chooseCluster(*function, attributes.cluster, grid)) {
    launch.cluster = *cluster;
    launch.explicitCluster = true;
  }
  uint64_t size = product(launch.cluster);
  launch.residentClusters =
      residentClusters(residentBlocks(*function, product(block), shared), size);
  if (launch.cooperative && product(grid) > launch.residentClusters * size)
    fail(COOPERATIVE_LAUNCH_TOO_LARGE, "the grid has %lu blocks, and %lu fit at once",
         product(grid), launch.residentClusters * size);
  launch.parameters = packParameters(function->info(), values, extra);
  // Work runs late, so the launch ahead has not run yet unless something has waited for it.
  if (launch.dependent && launch.sm >= 90 && stream->lastTraffic &&
      (stream->capture || !stream->last->done)) {
    stream->lastTraffic->wanted = true;
    launch.predecessor = stream->lastTraffic;
  }
  auto traffic = launch.traffic = std::make_shared<Traffic>();
  submit(*stream, [function, launch = std::move(launch)] { run(*function, launch); });
  stream->lastTraffic = traffic;
}

/// CUlaunchConfig.
struct LaunchConfig {
  struct Attribute {
    enum Id : int {
      Ignore = 0,
      AccessPolicyWindow = 1,
      Cooperative = 2,
      ClusterDimension = 4,
      ClusterSchedulingPolicy = 5,
      MayStartEarly = 6,
      Priority = 8,
      SharedMemoryCarveout = 14
    } id;
    alignas(8) uint32_t value[16];
  };
  Sizes grid, block;
  unsigned shared;
  Handle stream;
  const Attribute *attributes;
  unsigned attributeCount;
};

Attributes attributesOf(const LaunchConfig &config) {
  Attributes attributes;
  for (unsigned i = 0; i < config.attributeCount; ++i) {
    auto &[id, value] = (&deref(config.attributes))[i];
    using enum LaunchConfig::Attribute::Id;
    switch (id) {
    case Cooperative:
      attributes.cooperative = value[0];
      break;
    case ClusterDimension:
      attributes.cluster = {value[0], value[1], value[2]};
      break;
    case MayStartEarly:
      attributes.dependent = value[0];
      break;
    // A GPU may ignore these too.
    case Ignore:
    case AccessPolicyWindow:
    case ClusterSchedulingPolicy:
    case Priority:
    case SharedMemoryCarveout:
      break;
    default:
      fail(NOT_SUPPORTED, "the simulator does not have the launch attribute %d", int(id));
    }
  }
  return attributes;
}

} // namespace

extern "C" {

Result cuLaunchKernel(Handle function, unsigned gridX, unsigned gridY, unsigned gridZ,
                      unsigned blockX, unsigned blockY, unsigned blockZ, unsigned shared,
                      Handle stream, void **values, void **extra) {
  return call([&] {
    launch(function, {gridX, gridY, gridZ}, {blockX, blockY, blockZ}, shared, stream, values, extra,
           {});
  });
}

Result cuLaunchCooperativeKernel(Handle function, unsigned gridX, unsigned gridY, unsigned gridZ,
                                 unsigned blockX, unsigned blockY, unsigned blockZ, unsigned shared,
                                 Handle stream, void **values) {
  return call([&] {
    launch(function, {gridX, gridY, gridZ}, {blockX, blockY, blockZ}, shared, stream, values,
           nullptr, {.cooperative = true});
  });
}

Result cuLaunchKernelEx(const LaunchConfig *config, Handle function, void **values, void **extra) {
  return call([&] {
    Attributes attributes = attributesOf(deref(config));
    launch(function, config->grid, config->block, config->shared, config->stream, values, extra,
           attributes);
  });
}

/// By CUfunction_attribute.
Result cuFuncGetAttribute(int *value, int attribute, Handle handle) {
  return call([&] {
    const Function &function = *functionOf(handle);
    const KernelInfo &kernel = function.info();
    auto [x, y, z] = requiredCluster(function).value_or(Sizes{});
    const int values[] = {maxThreadsOf(kernel),
                          int(kernel.staticSharedBytes),
                          int(kernel.constantBytes),
                          int(kernel.localBytes),
                          registersOf(kernel),
                          function.module->targetSm,
                          machine().chip->sm,
                          0,
                          function.maxDynamicShared,
                          function.carveout,
                          kernel.needsCluster,
                          int(x),
                          int(y),
                          int(z),
                          function.allowsLargeClusters};
    require(attribute >= 0 && attribute < 16, "unknown function attribute");
    deref(value) = attribute < int(std::size(values)) ? values[attribute] : 0;
  });
}

Result cuFuncSetAttribute(Handle handle, int attribute, int value) {
  return call([&] {
    Function &function = *functionOf(handle);
    if (attribute == 8) {
      int room = machine().chip->maxSharedPerBlock() - function.info().staticSharedBytes;
      if (value < 0 || value > room)
        fail(INVALID_VALUE, "dynamic shared memory must be from 0 to %d bytes", room);
      function.maxDynamicShared = value;
    } else if (attribute >= 11 && attribute <= 13) {
      require(!function.info().exactCluster, "the kernel has its own .reqnctapercluster",
              NOT_PERMITTED);
      require(value >= 0 && value <= 16, "a cluster has at most 16 blocks");
      function.cluster[attribute - 11] = value;
    } else if (attribute == 14) {
      function.allowsLargeClusters = value;
    } else if (attribute != 15) {
      require(attribute == 9, "the attribute is read-only");
      require(value >= -1 && value <= 100, "the carve-out must be a percentage, or -1");
      function.carveout = value;
    }
  });
}

Result cuFuncSetCacheConfig(Handle function, int preference) {
  return call([&] { require(functionOf(function) && unsigned(preference) < 4, "unknown choice"); });
}

Result cuFuncGetParamInfo(Handle function, size_t index, size_t *offset, size_t *size) {
  return call([&] {
    auto &parameters = functionOf(function)->info().parameters;
    require(index < parameters.size(), "the kernel has no such parameter");
    deref(offset) = parameters[index].offset;
    if (size)
      *size = parameters[index].size;
  });
}

Result cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, Handle function, int threads,
                                                   size_t shared) {
  return call([&] { deref(blocks) = residentBlocks(*functionOf(function), threads, shared); });
}

Result cuOccupancyMaxActiveClusters(int *clusters, Handle handle, const LaunchConfig *config) {
  return call([&] {
    const Function &function = *functionOf(handle);
    Attributes attributes = attributesOf(deref(config));
    auto cluster = chooseCluster(function, attributes.cluster, config->grid);
    require(cluster.has_value(), "neither the kernel nor the configuration names a cluster",
            INVALID_CLUSTER_SIZE);
    deref(clusters) = residentClusters(
        residentBlocks(function, product(config->block), config->shared), product(*cluster));
  });
}

Result cuOccupancyMaxPotentialClusterSize(int *size, Handle handle, const LaunchConfig *config) {
  return call([&] {
    const Function &function = *functionOf(handle);
    std::optional<Sizes> required = requiredCluster(function);
    bool fits = residentBlocks(function, product(deref(config).block), config->shared);
    deref(size) = !fits ? 0 : required ? product(*required) : largestCluster(function);
  });
}

Result cuOccupancyMaxPotentialBlockSize(int *gridSize, int *blockSize, Handle handle,
                                        size_t (*sharedFor)(int), size_t shared, int limit) {
  int most = 0;
  Result result = call([&] {
    require(gridSize && blockSize && limit >= 0, "a pointer is null, or the limit is negative");
    most = maxThreadsOf(functionOf(handle)->info());
    most = limit ? std::min(most, limit) : most;
    *gridSize = *blockSize = 0;
  });
  // The callback runs with the driver unlocked.
  for (int rounded = roundUp(most, 32); rounded > 0 && result == SUCCESS; rounded -= 32) {
    int threads = std::min(rounded, most);
    size_t bytes = sharedFor ? sharedFor(threads) : shared;
    result = call([&] {
      int grid =
          residentBlocks(*functionOf(handle), threads, bytes) * machine().chip->multiprocessors;
      if (grid * threads > *gridSize * *blockSize)
        *gridSize = grid, *blockSize = threads;
    });
  }
  return result;
}
}
