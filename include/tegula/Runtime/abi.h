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

/* Runs the programs numbered `first` up to `end`, in order; axis 0 of the grid varies fastest.
 *
 * Each argument fills the low bytes of one slot, in its own type. `scratch` belongs to the calling
 * thread and holds the kernel's `scratch_bytes`. Before a thread's first call of a launch, the
 * caller zeroes its first TEGULA_SCRATCH_HEADER bytes; between calls of one launch it leaves it
 * alone. Returns 0, or 1 after filling in `fault`. */
typedef int32_t (*TegulaKernel)(const uint64_t *arguments, const int32_t *grid, int64_t first,
                                int64_t end, void *scratch, TegulaFault *fault);

#endif
