// Our own kernels, for nvcc to compile.

#include <assert.h>
#include <cooperative_groups.h>
#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <stdio.h>

namespace cg = cooperative_groups;
#define KERNEL extern "C" __global__ void

KERNEL tree_sum(const int *x, int *total, int count) {
  __shared__ int partial[256];
  int me = threadIdx.y * blockDim.x + threadIdx.x, at = blockIdx.x * 256 + me;
  partial[me] = at < count ? x[at] : 0;
  __syncthreads();
  for (int half = 128; half >= 32; half /= 2) {
    if (me < half)
      partial[me] += partial[me + half];
    __syncthreads();
  }
  if (me >= 32)
    return;
  for (int half = 16; half; half /= 2) {
    if (me < half)
      partial[me] += partial[me + half];
    __syncwarp();
  }
  if (me == 0)
    atomicAdd(total, partial[0]);
}

KERNEL warp_collectives(const int *x, int *out) {
  int lane = threadIdx.x, value = x[lane], running = value;
  for (int step = 1; step < 32; step *= 2) {
    int below = __shfl_up_sync(~0u, running, step);
    running += lane >= step ? below : 0;
  }
  unsigned odd = __ballot_sync(~0u, value & 1);
  out[lane] = running;
  out[32 + lane] = odd;
  out[64 + lane] = __match_any_sync(~0u, value);
  out[96 + lane] = value & 1 ? __reduce_add_sync(odd, value) : __reduce_max_sync(~odd, value);
  out[128 + lane] = __shfl_down_sync(~0u, value, 3, 8);
  out[160 + lane] = __shfl_sync(~0u, value, 5, 16);
  out[192 + lane] = __syncthreads_count(value > 3) + 100 * __any_sync(~0u, value == 7) +
                    1000 * __all_sync(~0u, value < 8);
}

struct Walk {
  int steps;
  long long peak;
};

__device__ __noinline__ long long next_term(long long n) { return n % 2 ? 3 * n + 1 : n / 2; }

__device__ __noinline__ Walk walk(long long n, int *recent) {
  Walk result{0, n};
  for (; n != 1; ++result.steps) {
    recent[result.steps % 8] = n = next_term(n);
    result.peak = max(result.peak, n);
  }
  return result;
}

KERNEL collatz(long long *out, int count) {
  int me = blockIdx.x * blockDim.x + threadIdx.x, recent[8] = {};
  if (me >= count)
    return;
  Walk result = me % 3 ? walk(me + 1, recent) : walk(2 * me + 1, recent);
  out[3 * me] = result.steps;
  out[3 * me + 1] = result.peak;
  out[3 * me + 2] = recent[me % 8];
}

__constant__ int weights[4] = {3, -1, 4, 2};
__device__ int launches;

KERNEL weighted_histogram(const unsigned char *x, int *bins, int count) {
  extern __shared__ int own[];
  for (int bin = threadIdx.x; bin < 256; bin += blockDim.x)
    own[bin] = 0;
  __syncthreads();
  for (int at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x)
    atomicAdd(&own[x[at]], weights[at % 4]);
  __syncthreads();
  for (int bin = threadIdx.x; bin < 256; bin += blockDim.x)
    atomicAdd(&bins[bin], own[bin]);
  if (blockIdx.x + threadIdx.x == 0)
    bins[256] = ++launches;
}

KERNEL every_thread_takes_a_lock(int *lock, int *total) {
  while (atomicCAS(lock, 0, 1))
    ;
  __threadfence();
  *total += threadIdx.x;
  __threadfence();
  atomicExch(lock, 0);
}

KERNEL library_functions(const double *x, double *out, float *narrow) {
  int me = blockIdx.x * blockDim.x + threadIdx.x;
  double a = x[me];
  float b = a;
  double wide[] = {sin(a * 1e9), exp(a), log(fabs(a)), pow(fabs(a), a), erf(a), cbrt(a), atan(a)};
  float small[] = {sinf(b * 1e9f), expf(b),  logf(fabsf(b)), powf(fabsf(b), b),
                   erff(b),        cbrtf(b), atanf(b)};
  for (int i = 0; i < 7; ++i) {
    out[7 * me + i] = wide[i];
    narrow[7 * me + i] = small[i];
  }
}

KERNEL packed_halves(const __half2 *x, const __nv_bfloat162 *y, float4 *out) {
  int me = threadIdx.x;
  float2 a = __half22float2(__hmax2(__hfma2(x[me], x[me], x[me]), __habs2(x[me])));
  float2 b = __bfloat1622float2(__hsub2(__hmul2(y[me], y[me]), y[me]));
  out[me] = make_float4(a.x, a.y, b.x, b.y);
}

KERNEL staged_reverse(const int4 *x, int4 *out, int rounds) {
  __shared__ int4 stages[2][64];
  int me = threadIdx.x;
  __pipeline_memcpy_async(&stages[0][me], &x[me], 16);
  __pipeline_commit();
  for (int round = 0; round < rounds; ++round) {
    if (round + 1 < rounds)
      __pipeline_memcpy_async(&stages[(round + 1) % 2][me], &x[(round + 1) * 64 + me], 16);
    __pipeline_commit();
    __pipeline_wait_prior(1);
    __syncthreads();
    out[round * 64 + me] = stages[round % 2][63 - me];
    __syncthreads();
  }
}

// One warp copies and the other reads. The copies are cp.async on sm_80, and TMA on sm_90.
KERNEL producer_and_consumer(const int *x, int *out, int rounds) {
  __shared__ alignas(16) int buffer[32];
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ cuda::barrier<cuda::thread_scope_block> full, empty;
  if (threadIdx.x == 0) {
    init(&full, 64);
    init(&empty, 64);
  }
  __syncthreads();
  for (int round = 0; round < rounds; ++round) {
    if (threadIdx.x == 0)
      cuda::memcpy_async(buffer, x + 32 * round, cuda::aligned_size_t<16>(sizeof(buffer)), full);
    full.arrive_and_wait();
    if (threadIdx.x >= 32)
      out[32 * round + threadIdx.x - 32] = buffer[63 - threadIdx.x];
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    empty.arrive_and_wait();
  }
}

KERNEL print_formats(const float *x) {
  assert(x[threadIdx.x] > 0);
  printf("%2d|%-6.2f|%lld|%#x|%c|%s|%%|%e\n", int(threadIdx.x) - 1, x[threadIdx.x], 1ll << 40, 255,
         'a' + threadIdx.x, "text", 1e-3);
}

// D = A B for one tile. The fragments follow the figures of the PTX manual, and B is stored by
// columns.
#define MMA_KERNEL(name, instruction, type, constraint)                                            \
  KERNEL name(const unsigned *a, const unsigned *b, type *d) {                                     \
    int group = threadIdx.x / 4, member = threadIdx.x % 4, at = 8 * group + member;                \
    type c[4] = {1, 1, 1, 1};                                                                      \
    asm(instruction " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                       \
        : constraint(c[0]), constraint(c[1]), constraint(c[2]), constraint(c[3])                   \
        : "r"(a[at]), "r"(a[at + 64]), "r"(a[at + 4]), "r"(a[at + 68]), "r"(b[at]),                \
          "r"(b[at + 4]));                                                                         \
    for (int i = 0; i < 4; ++i)                                                                    \
      d[8 * (group + i / 2 * 8) + 2 * member + i % 2] = c[i];                                      \
  }

MMA_KERNEL(mma_f16, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", float, "+f")
MMA_KERNEL(mma_bf16, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", float, "+f")
MMA_KERNEL(mma_tf32, "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", float, "+f")
MMA_KERNEL(mma_mixed_bytes, "mma.sync.aligned.m16n8k32.row.col.s32.s8.u8.s32", int, "+r")
#if __CUDA_ARCH__ >= 890
MMA_KERNEL(mma_mixed_fp8, "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e5m2.f32", float, "+f")
#endif

KERNEL rotate_across_the_grid(int *x, int *spare, int rounds) {
  cg::grid_group grid = cg::this_grid();
  int me = grid.thread_rank(), size = grid.size();
  for (int round = 0; round < rounds; ++round) {
    spare[me] = x[(me + 100) % size];
    grid.sync();
    x[me] = spare[me] + 1;
    grid.sync();
  }
}

KERNEL count_in_bytes(unsigned char *counts) {
  cuda::atomic_ref<unsigned char, cuda::thread_scope_device> count(counts[blockIdx.x]);
  count.fetch_add(1, cuda::memory_order_relaxed);
}
