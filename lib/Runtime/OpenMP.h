#pragma once

namespace tegula::runtime {

/// Runs `work(data)` on `threads` threads of the OpenMP team that this process already has, the
/// caller included. False, with nothing run, if there is no such team that is safe to use.
///
/// PyTorch's OpenMP threads spin for milliseconds after each op. With a pool of our own beside
/// them, each would wait for the other's cores: a 0.1 ms add after one of our kernels took 3.9 ms.
bool runOnOpenMPTeam(void (*work)(void *), void *data, int threads);

/// Within that `work`. The calling thread has rank 0.
int rankInOpenMPTeam();

} // namespace tegula::runtime
