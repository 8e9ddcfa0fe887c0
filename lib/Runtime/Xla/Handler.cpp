// The two functions that XLA calls. A call's one attribute is the key of a prepared launch.
#include "Abi.h"
#include "Launch.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <stdexcept>

namespace nb = nanobind;

namespace tegula::xla {
namespace {

/// Entries are never removed: XLA does not say when it drops a program, and may run one at exit.
template <typename Entry> class Registry {
public:
  static Registry &get() {
    static auto *instance = new Registry;
    return *instance;
  }

  void add(const std::string &key, const Entry &entry) {
    std::unique_lock lock(mutex);
    entries.try_emplace(key, entry);
  }

  const Entry &find(const abi::CallFrame &frame) {
    const abi::Attributes &attributes = frame.attributes;
    if (attributes.count != 1 || attributes.kinds[0] != abi::kStringAttribute)
      throw std::runtime_error("a Tegula call has one attribute, which is a string");
    const auto *key = static_cast<const abi::Text *>(attributes.items[0]);
    std::shared_lock lock(mutex);
    auto found = entries.find(std::string_view(key->data, key->length));
    if (found == entries.end())
      throw std::runtime_error("this program holds a Tegula kernel that was lowered in another "
                               "process: trace and lower the function again in this one");
    return found->second;
  }

private:
  std::shared_mutex mutex;
  std::map<std::string, Entry, std::less<>> entries;
};

/// The address of each operand, once it is sure to be what the kernel was compiled for.
std::vector<uint64_t> buffersOf(const Launch &launch, const abi::CallFrame &frame) {
  std::vector<uint64_t> addresses;
  auto refuse = [&](const Operand &operand, const std::string &reason) {
    throw std::runtime_error("argument `" + operand.name + "` of " + launch.name + " " + reason);
  };
  for (const Operand &operand : launch.operands) {
    const abi::Buffers &list = operand.isResult ? frame.results : frame.arguments;
    if (operand.index >= static_cast<size_t>(list.count))
      refuse(operand, "is missing");
    const abi::Buffer &buffer = *list.items[operand.index];
    int64_t elements = 1;
    for (int64_t axis = 0; axis < buffer.rank; ++axis)
      elements *= buffer.shape[axis];
    if (elements != operand.elements)
      refuse(operand, "has " + std::to_string(elements) + " elements, but was lowered with " +
                          std::to_string(operand.elements));
    uint64_t address = reinterpret_cast<uintptr_t>(buffer.data);
    if (elements && address % operand.alignment)
      refuse(operand, "is not aligned to " + std::to_string(operand.alignment) + " bytes");
    for (size_t i = 0; i < addresses.size(); ++i) {
      const Operand &other = launch.operands[i];
      if ((operand.isResult || other.isResult) &&
          std::max(address, addresses[i]) <
              std::min(address + operand.bytes, addresses[i] + other.bytes))
        refuse(operand, "shares memory with `" + other.name + "`, and one of them is written");
    }
    addresses.push_back(address);
  }
  return addresses;
}

bool isEmpty(const Launch &launch) { return !launch.items() || std::ranges::count(launch.grid, 0); }

void report(const Launch &launch, const std::optional<FaultRecord> &record) {
  if (!record)
    return;
  nb::gil_scoped_acquire locked;
  throw std::runtime_error(nb::cast<std::string>((*launch.describeFault)(*record)));
}

/// `launch`, or a copy of it in `completed` with the numbers that were passed at run time.
template <typename Entry>
const Entry &complete(const Entry &launch, const abi::CallFrame &frame,
                      std::optional<Entry> &completed, auto fetch) {
  if (!launch.passedSlots)
    return launch;
  std::vector<uint64_t> words(launch.grid.size() + launch.passedSlots->size());
  const abi::Buffer *buffer =
      frame.arguments.count ? frame.arguments.items[frame.arguments.count - 1] : nullptr;
  if (!buffer || buffer->rank != 1 || size_t(buffer->shape[0]) != 2 * words.size())
    throw std::runtime_error("the numbers for " + launch.name + " are missing");
  fetch(words, buffer->data);
  Entry &copy = completed.emplace(launch);
  auto word = words.begin();
  for (int32_t &size : copy.grid)
    size = static_cast<int32_t>(*word++);
  for (size_t slot : *launch.passedSlots)
    copy.slots[slot] = *word++;
  return copy;
}

abi::Error *runOnCpu(const abi::CallFrame &frame) {
  auto fetch = [](std::vector<uint64_t> &words, const void *address) {
    std::memcpy(words.data(), address, words.size() * sizeof(uint64_t));
  };
  std::optional<CpuLaunch> completed;
  const auto &launch = complete(Registry<CpuLaunch>::get().find(frame), frame, completed, fetch);
  if (!isEmpty(launch))
    report(launch, launch.run(buffersOf(launch, frame)));
  return nullptr;
}

abi::Error *runOnGpu(const abi::CallFrame &frame) {
  const auto &launches = Registry<std::vector<GpuLaunch>>::get().find(frame);
  abi::StreamQuery query{.execution = frame.execution};
  if (abi::Error *error = frame.api->getStream(&query))
    return error;
  CUcontext context = launches.at(0).contextOf(query.stream);
  auto launch = std::ranges::find(launches, context,
                                  [](const GpuLaunch &each) { return each.kernel().context; });
  if (launch == launches.end())
    throw std::runtime_error(launches[0].name + " is not loaded in the context of XLA's stream");
  if (!isEmpty(*launch)) {
    auto buffers = buffersOf(*launch, frame);
    void *workspace = frame.results.items[frame.results.count - 1]->data;
    auto fetch = [&](std::vector<uint64_t> &words, const void *address) {
      launch->fetch(words, address, query.stream);
    };
    std::optional<GpuLaunch> completed;
    const GpuLaunch &ready = complete(*launch, frame, completed, fetch);
    report(ready, ready.run(buffers, reinterpret_cast<uintptr_t>(workspace), query.stream));
  }
  return nullptr;
}

template <auto run> abi::Error *handle(const abi::CallFrame *frame) {
  if (abi::Extension *query = frame->header.extensions;
      query && query->kind == abi::kMetadataQuery) {
    // An older XLA refuses a newer handler, yet has every field that this one reads.
    int minor = std::min(abi::kMinorVersion, frame->api->version.minor);
    query->metadata->version = {{sizeof(abi::Version)}, 0, minor};
    query->metadata->traits = 0;
    return nullptr;
  }
  try {
    return run(*frame);
  } catch (const std::exception &problem) {
    abi::NewError error{.message = problem.what(), .code = abi::kFailedPrecondition};
    return frame->api->createError(&error);
  }
}

} // namespace

void addToModule(nb::module_ &parent) {
  nb::module_ m = parent.def_submodule("xla");
  m.attr("cpu_handler") = nb::capsule(reinterpret_cast<void *>(handle<runOnCpu>));
  m.attr("gpu_handler") = nb::capsule(reinterpret_cast<void *>(handle<runOnGpu>));
  m.def("add_cpu", [](const std::string &key, const CpuLaunch &launch) {
    Registry<CpuLaunch>::get().add(key, launch);
  });
  m.def("add_gpus", [](const std::string &key, const std::vector<GpuLaunch> &launches) {
    Registry<std::vector<GpuLaunch>>::get().add(key, launches);
  });

  // Each constructor takes its record's fields in order.
  nb::class_<Operand>(m, "Operand")
      .def(nb::init<std::string, size_t, bool, size_t, int64_t, int64_t, int64_t,
                    std::vector<int64_t>>());
  nb::class_<Launch>(m, "Launch")
      .def(
          nb::init<std::string, std::vector<uint64_t>, std::vector<Operand>, std::array<int32_t, 3>,
                   std::vector<int64_t>, nb::object, decltype(Launch::passedSlots)>());
  nb::class_<CpuLaunch>(m, "CpuLaunch").def(nb::init<Launch, uintptr_t, size_t, bool, int>());
  nb::class_<GpuLaunch>(m, "GpuLaunch").def(nb::init<Launch, std::vector<uint64_t>>());
}

} // namespace tegula::xla
