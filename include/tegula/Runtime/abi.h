/* How a compiled CPU kernel is called. Its object file needs only the C and math libraries. */
#ifndef TEGULA_RUNTIME_ABI_H
#define TEGULA_RUNTIME_ABI_H

#include <stdint.h>

/* A failed check. GPU kernels fill in the same record. */
typedef struct TegulaFault {
  int64_t site; /* 1 + the check's position in the kernel's `faults` metadata; 0 if none failed */
  int64_t program[3];
  int64_t lane; /* the row-major position in the tile */
  int64_t detail;
} TegulaFault;

#define TEGULA_SCRATCH_ALIGNMENT 64
#define TEGULA_SCRATCH_HEADER 64

/* How many programs may wait for later ones at once, and how much scratch they may hold. Past that,
 * the launch fails with this `site`, and their number as the `detail`. */
#define TEGULA_MOST_WAITING_PROGRAMS 5000
#define TEGULA_MOST_WAITING_BYTES (1ull << 32)
#define TEGULA_SITE_DEADLOCK (-1)

#define TEGULA_ROW_LOCKS 1024

enum { TEGULA_IN_LOOP, TEGULA_BEFORE_LIBRARY_CALL, TEGULA_AFTER_LIBRARY_CALL };

/* The start of the scratch memory. Only kernels that may wait, print or have atomics use it. */
typedef struct TegulaHeader {
  /* May be null. A loop that may wait for another program calls it every 32 iterations, with a hash
   * of the values that steer the loop. If it returns non-zero, the kernel returns 1 at once. */
  int32_t (*pause)(struct TegulaHeader *header, int32_t reason, int64_t position);
  void *caller;
  int32_t has_worked; /* set by such a kernel when it changes memory, and cleared by the caller */
  int32_t iterations;
  /* May be null. A kernel whose atomics write calls it first, with a bit for each argument whose
   * rows it would rather update under locks. If nothing else can run atomics there meanwhile, it
   * may get TEGULA_ROW_LOCKS free int32_t, 64 bytes apart. With null, it uses atomic instructions.
   */
  int32_t *(*begin_atomics)(struct TegulaHeader *header, const uint64_t *arguments,
                            uint64_t locked);
} TegulaHeader;

/* Runs the programs numbered `first` up to `end`, in order; axis 0 of the grid varies fastest.
 *
 * Each argument fills the low bytes of one slot, in its own type. `scratch` belongs to the calling
 * thread and holds the kernel's `scratch_bytes`. Before a thread's first call of a launch, the
 * caller zeroes its first TEGULA_SCRATCH_HEADER bytes, and may then set `caller` and the callbacks.
 * A kernel whose metadata says `may_wait` takes one program in each call.
 * Returns 0, or 1 after filling in `fault`. */
typedef int32_t (*TegulaKernel)(const uint64_t *arguments, const int32_t *grid, int64_t first,
                                int64_t end, void *scratch, TegulaFault *fault);

#endif
