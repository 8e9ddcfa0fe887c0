#pragma once

// The values and layouts of the CUDA driver API that several files need, so that the simulator
// builds without a CUDA header.

#include <cstddef>
#include <cstdint>

namespace tegula::sim::driver {

// clang-format off
#define TEGULA_CUDA_ERRORS(X)                                                                      \
  X(INVALID_VALUE, 1, "invalid argument")                                                          \
  X(OUT_OF_MEMORY, 2, "out of memory")                                                             \
  X(NOT_INITIALIZED, 3, "the driver is not initialised")                                           \
  X(NO_DEVICE, 100, "there is no CUDA device")                                                     \
  X(INVALID_DEVICE, 101, "invalid device ordinal")                                                 \
  X(INVALID_IMAGE, 200, "invalid kernel image")                                                    \
  X(INVALID_CONTEXT, 201, "invalid context")                                                       \
  X(NO_BINARY_FOR_GPU, 209, "no kernel image suits the device")                                    \
  X(UNSUPPORTED_LIMIT, 215, "the device has no such limit")                                        \
  X(INVALID_PTX, 218, "the PTX did not compile")                                                   \
  X(FILE_NOT_FOUND, 301, "file not found")                                                         \
  X(OPERATING_SYSTEM, 304, "a call to the operating system failed")                                \
  X(INVALID_HANDLE, 400, "invalid handle")                                                         \
  X(ILLEGAL_STATE, 401, "the resource is in the wrong state for this call")                        \
  X(NOT_FOUND, 500, "symbol not found")                                                            \
  X(NOT_READY, 600, "the work has not finished")                                                   \
  X(ILLEGAL_ADDRESS, 700, "a kernel accessed an illegal address")                                  \
  X(LAUNCH_OUT_OF_RESOURCES, 701, "the launch needs too many resources")                           \
  X(LAUNCH_TIMEOUT, 702, "a kernel did not finish")                                                \
  X(PEER_ACCESS_ALREADY_ENABLED, 704, "peer access is already enabled")                            \
  X(PEER_ACCESS_NOT_ENABLED, 705, "peer access is not enabled")                                    \
  X(CONTEXT_IS_DESTROYED, 709, "the context is destroyed")                                         \
  X(ASSERT, 710, "a kernel failed an assertion")                                                   \
  X(HOST_MEMORY_ALREADY_REGISTERED, 712, "the host memory is already registered")                  \
  X(HOST_MEMORY_NOT_REGISTERED, 713, "the host memory is not registered")                          \
  X(ILLEGAL_INSTRUCTION, 715, "a kernel ran an illegal instruction")                               \
  X(MISALIGNED_ADDRESS, 716, "a kernel accessed a misaligned address")                             \
  X(LAUNCH_FAILED, 719, "a kernel failed")                                                         \
  X(COOPERATIVE_LAUNCH_TOO_LARGE, 720, "too many blocks for a cooperative launch")                 \
  X(NOT_PERMITTED, 800, "the call is not permitted here")                                          \
  X(NOT_SUPPORTED, 801, "the call is not supported")                                               \
  X(STREAM_CAPTURE_UNSUPPORTED, 900, "the call is not permitted during stream capture")            \
  X(STREAM_CAPTURE_INVALIDATED, 901, "an earlier error invalidated the capture")                   \
  X(STREAM_CAPTURE_MERGE, 902, "the call would merge two captures")                                \
  X(STREAM_CAPTURE_UNMATCHED, 903, "the capture did not begin in this stream")                     \
  X(STREAM_CAPTURE_UNJOINED, 904, "the capture has work that was never joined")                    \
  X(STREAM_CAPTURE_ISOLATION, 905, "the dependency would cross the boundary of a capture")         \
  X(STREAM_CAPTURE_IMPLICIT, 906, "the legacy stream would depend on a capturing stream")          \
  X(CAPTURED_EVENT, 907, "the event was last recorded in a capturing stream")                      \
  X(STREAM_CAPTURE_WRONG_THREAD, 908, "the capture began in another thread")                       \
  X(INVALID_CLUSTER_SIZE, 912, "the cluster size does not suit the kernel or the device")          \
  X(UNKNOWN, 999, "unknown error")
// clang-format on

enum Result : int {
  SUCCESS = 0,
#define X(name, value, text) name = value,
  TEGULA_CUDA_ERRORS(X)
#undef X
};

/// A CUcontext, CUstream, CUmodule and so on. Ours are numbers that are never reused, so a stale
/// handle is an error rather than a crash.
using Handle = uintptr_t;
using Address = uint64_t;

constexpr Handle kLegacyStream = 1, kPerThreadStream = 2;
constexpr int kDriverVersion = 13000;

enum class MemoryType : unsigned { Host = 1, Device = 2, Array = 3, Unified = 4 };
enum class CaptureMode : int { Global = 0, ThreadLocal = 1, Relaxed = 2 };

} // namespace tegula::sim::driver
