#include "Machine.h"

using namespace tegula::sim::driver;

namespace {

Context &createContext(Device &device) {
  auto context = std::make_shared<Context>(device);
  context->handle = machine().contexts.add(context);
  return *context;
}

Context &primaryOf(int ordinal) {
  Device &device = machine().device(ordinal);
  if (!device.primary)
    device.primary = &createContext(device);
  return *device.primary;
}

void activate(Context &context) {
  if (!std::exchange(context.active, true))
    context.id = newHandle();
}

/// Frees all that the context owns. The object stays, since queued work elsewhere may name it.
void reset(Context &context) {
  drainAll();
  Machine &state = machine();
  for (auto capture : std::vector(state.captures))
    for (auto &stream : capture->streams)
      if (stream->context == &context) {
        endCapture(*capture);
        break;
      }
  state.streams.removeAll(context);
  state.events.removeAll(context);
  state.functions.removeAll(context);
  state.modules.removeAll(context);
  state.linkers.removeAll(context);
  state.memory.releaseAll(context);
  for (auto &[handle, other] : state.contexts.all)
    other->peers.erase(context.handle);
  context.active = false;
  context.sticky.reset();
  context.peers.clear();
  context.limits.clear();
  context.legacy.reset();
  context.threadStreams.clear();
}

/// Null stands for the current context. Unlike most calls, those that use this outlive a fault.
Context &named(Handle handle) {
  auto &stack = thisThread().contexts;
  require(handle || !stack.empty(), "this thread has no current context", INVALID_CONTEXT);
  Context &context = *machine().contexts.get(handle ? handle : stack.back());
  require(context.active, "the context was released or reset", CONTEXT_IS_DESTROYED);
  return context;
}

size_t &limitOf(int limit) {
  // The stack, the printf buffer and the malloc heap.
  constexpr size_t defaults[] = {1024, 1 << 20, 8 << 20};
  require(limit >= 0 && limit < 3, "the simulator has no such limit", UNSUPPORTED_LIMIT);
  return currentContext().limits.try_emplace(limit, defaults[limit]).first->second;
}

} // namespace

extern "C" {

Result cuDevicePrimaryCtxRetain(Handle *handle, int device) {
  return call([&] {
    Context &context = primaryOf(device);
    deref(handle) = context.handle;
    activate(context);
    ++context.device.retains;
  });
}

Result cuDevicePrimaryCtxRelease_v2(int device) {
  return call([&] {
    Context &context = primaryOf(device);
    require(context.device.retains, "the primary context is not retained", INVALID_CONTEXT);
    if (--context.device.retains == 0)
      reset(context);
  });
}

Result cuDevicePrimaryCtxReset_v2(int device) {
  return call([&] { reset(primaryOf(device)); });
}

Result cuDevicePrimaryCtxSetFlags_v2(int device, unsigned flags) {
  return call([&] { primaryOf(device).flags = flags; });
}

Result cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  return call([&] {
    deref(flags) = primaryOf(device).flags;
    deref(active) = primaryOf(device).active;
  });
}

Result cuCtxCreate_v2(Handle *handle, unsigned flags, int device) {
  return call([&] {
    deref(handle);
    Context &context = createContext(machine().device(device));
    activate(context);
    context.flags = flags;
    thisThread().contexts.push_back(*handle = context.handle);
  });
}

Result cuCtxCreate_v4(Handle *handle, void *, unsigned flags, int device) {
  return cuCtxCreate_v2(handle, flags, device);
}

Result cuCtxDestroy_v2(Handle handle) {
  return call([&] {
    require(handle, "the context is null");
    Context &context = named(handle);
    require(context.device.primary != &context, "a primary context is released, not destroyed",
            INVALID_CONTEXT);
    reset(context);
    if (auto &stack = thisThread().contexts; !stack.empty() && stack.back() == handle)
      stack.pop_back();
  });
}

Result cuCtxGetCurrent(Handle *handle) {
  return call([&] {
    auto &stack = thisThread().contexts;
    deref(handle) = stack.empty() ? 0 : stack.back();
  });
}

Result cuCtxSetCurrent(Handle handle) {
  return call([&] {
    if (handle)
      machine().contexts.get(handle);
    auto &stack = thisThread().contexts;
    if (!stack.empty())
      stack.pop_back();
    if (handle)
      stack.push_back(handle);
  });
}

Result cuCtxPushCurrent_v2(Handle handle) {
  return call([&] { thisThread().contexts.push_back(machine().contexts.get(handle)->handle); });
}

Result cuCtxPopCurrent_v2(Handle *handle) {
  return call([&] {
    auto &stack = thisThread().contexts;
    require(!stack.empty(), "this thread has no current context", INVALID_CONTEXT);
    if (handle)
      *handle = stack.back();
    stack.pop_back();
  });
}

Result cuCtxGetDevice_v2(int *device, Handle handle) {
  return call([&] { deref(device) = named(handle).device.ordinal; });
}

Result cuCtxGetDevice(int *device) { return cuCtxGetDevice_v2(device, 0); }

Result cuCtxGetFlags(unsigned *flags) {
  return call([&] { deref(flags) = named(0).flags; });
}

Result cuCtxGetId(Handle handle, unsigned long long *id) {
  return call([&] { deref(id) = named(handle).id; });
}

Result cuCtxSynchronize_v2(Handle handle) {
  return call([&] { finish(named(handle)); });
}

Result cuCtxSynchronize() { return cuCtxSynchronize_v2(0); }

Result cuCtxGetLimit(size_t *value, int limit) {
  return call([&] { deref(value) = limitOf(limit); });
}

Result cuCtxSetLimit(int limit, size_t value) {
  return call([&] { limitOf(limit) = value; });
}

Result cuCtxEnablePeerAccess(Handle peer, unsigned flags) {
  return call([&] {
    Context &context = currentContext();
    require(!flags, "the flags must be zero");
    require(peer, "the peer is null", INVALID_CONTEXT);
    require(&named(peer).device != &context.device, "a device is not its own peer", INVALID_DEVICE);
    drain(context); // Kernels that are already queued do not gain the access.
    require(context.peers.insert(peer).second, "peer access is on", PEER_ACCESS_ALREADY_ENABLED);
  });
}

Result cuCtxDisablePeerAccess(Handle peer) {
  return call([&] {
    Context &context = currentContext();
    drain(context);
    require(context.peers.erase(peer), "peer access is off", PEER_ACCESS_NOT_ENABLED);
  });
}
}
