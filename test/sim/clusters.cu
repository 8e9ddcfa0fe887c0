// Our own kernels for clusters and for Blackwell, for nvcc to compile.

#define KERNEL extern "C" __global__ void

__device__ void sync_cluster() {
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
}

__device__ unsigned shared_address(const void *pointer) { return __cvta_generic_to_shared(pointer); }

KERNEL __cluster_dims__(2, 2, 1) whereabouts(unsigned *out) {
  __shared__ int own;
  void *next = __cluster_map_shared_rank(&own, (__clusterRelativeBlockRank() + 1) % 4);
  dim3 cluster = __clusterIdx(), inside = __clusterRelativeBlockIdx();
  unsigned found[] = {cluster.x, cluster.y, inside.x, inside.y, __clusterRelativeBlockRank(),
                      __cluster_query_shared_rank(next), __clusterGridDimInClusters().y,
                      __clusterSizeInBlocks() * __clusterDimIsSpecified()};
  for (int i = 0; i < 8; ++i)
    out[(blockIdx.y * gridDim.x + blockIdx.x) * 8 + i] = found[i];
}

// Each program keeps 32 of the bins.
KERNEL histogram(const int *x, int *counts) {
  __shared__ int bins[32];
  bins[threadIdx.x] = 0;
  sync_cluster();
  int value = x[blockIdx.x * 32 + threadIdx.x];
  atomicAdd(static_cast<int *>(__cluster_map_shared_rank(bins, value / 32)) + value % 32, 1);
  sync_cluster();
  atomicAdd(counts + __clusterRelativeBlockRank() * 32 + threadIdx.x, bins[threadIdx.x]);
}

// The next program gets three rows: by st.async, by red.async, and by a bulk copy that is added to.
KERNEL pass_on(const int *x, int *out) {
  __shared__ __align__(16) int rows[4][32];
  __shared__ unsigned long long arrived;
  int me = threadIdx.x, value = x[blockIdx.x * 32 + me];
  for (int row = 0; row < 4; ++row)
    rows[row][me] = value;
  unsigned own = shared_address(&arrived), signal, next;
  unsigned rank = (__clusterRelativeBlockRank() + 1) % __clusterSizeInBlocks();
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(signal) : "r"(own), "r"(rank));
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(next) : "r"(shared_address(rows)), "r"(rank));
  if (me == 0)
    asm volatile("mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%0], 384;" ::"r"(own) : "memory");
  asm volatile("fence.proxy.async;" ::: "memory");
  sync_cluster();
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.s32 [%0], %1, [%2];"
               "red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.max.s32 [%0+128], %1, [%2];"
               ::"r"(next + 4 * me), "r"(value), "r"(signal) : "memory");
  if (me == 0)
    asm volatile("cp.reduce.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes.add.s32 [%0], [%1], 128, [%2];"
                 ::"r"(next + 256), "r"(shared_address(rows[3])), "r"(signal) : "memory");
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%0], 0; @!done bra again; }" ::"r"(own) : "memory");
  for (int row = 0; row < 3; ++row)
    out[(row * gridDim.x + blockIdx.x) * 32 + me] = rows[row][me];
  sync_cluster();
}

struct __align__(32) Eight {
  float values[8];
};

KERNEL wide(const Eight *x, Eight *out) {
  Eight own = x[threadIdx.x];
  for (int i = 0; i < 8; i += 2) {
    float2 pair = {own.values[i], own.values[i + 1]};
    pair = __ffma2_rn(pair, pair, __fadd2_rz(pair, {1, 2}));
    own.values[i] = pair.x, own.values[i + 1] = pair.y;
  }
  out[threadIdx.x] = own;
}
