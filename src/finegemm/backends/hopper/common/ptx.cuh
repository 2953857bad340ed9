// Thin wrappers over the Hopper instructions that the kernels use. Shared memory is addressed by u32, and a "line" is
// 128 bytes. Global memory is read by plain loads only: the compiler may move a read-only load (ld.global.nc) above
// pdl_wait(), where it would see stale data.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

struct alignas(64) TensorMap { u64 opaque[16]; };

// ---- Warps

DEVICE int lane_index() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the whole warp agrees, which keeps what follows in uniform registers.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}
// Lane 0's value. The shuffle makes the compiler work it out here and keep it: a kernel parameter's first use misses
// the constant cache, which must not happen after the last wgmma.
DEVICE int early(int value) { return __shfl_sync(~0u, value, 0); }
// An inclusive scan: each lane gets the combination of the values up to its own.
template <class Combine> DEVICE int running(int value, Combine combine) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(~0u, value, distance);
    if (lane_index() >= distance) value = combine(value, earlier);
  }
  return value;
}
DEVICE int running_sum(int value) { return running(value, [](int a, int b) { return a + b; }); }
// An 8x8 matrix of 16-bit values, of which lane l has two in row l / 4.
DEVICE u32 transpose_matrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}
template <int COUNT> DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// ---- Shared memory

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }
// The same object, at an address that stays in a register. Otherwise ptxas reads a slow special register in loops.
template <class T> DEVICE T& kept(T& shared) { return *static_cast<T*>(__cvta_shared_to_generic(early(shared_address(&shared)))); }
DEVICE float load_shared(u32 at) {
  float v;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(v) : "r"(at) : "memory");
  return v;
}
DEVICE float2 load_shared2(u32 at) {
  float2 v;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(at) : "memory");
  return v;
}
DEVICE float4 load_shared4(u32 at) {
  float4 v;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(at) : "memory");
  return v;
}
template <int COUNT> DEVICE void load_shared_words(u32 at, u32* v) {
  if constexpr (COUNT == 2) asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(v[0]), "=r"(v[1]) : "r"(at) : "memory");
  else asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "r"(at) : "memory");
}
template <int COUNT> DEVICE u32 load_shared_bytes(u32 at) {
  u32 v;
  if (COUNT == 1) asm volatile("ld.shared.u8 %0, [%1];" : "=r"(v) : "r"(at) : "memory");
  else if (COUNT == 2) asm volatile("ld.shared.u16 %0, [%1];" : "=r"(v) : "r"(at) : "memory");
  else asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(at) : "memory");
  return v;
}
DEVICE void store_shared_byte(u32 at, u32 byte) { asm volatile("st.shared.b8 [%0], %1;" ::"r"(at), "r"(byte) : "memory"); }
DEVICE void store_shared_pair(u32 at, u16 bytes) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(at), "h"(bytes) : "memory");
}
template <int COUNT> DEVICE void store_shared_words(u32 at, const u32* v) {
  if constexpr (COUNT == 1) asm volatile("st.shared.b32 [%0], %1;" ::"r"(at), "r"(v[0]) : "memory");
  else if constexpr (COUNT == 2) asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(at), "r"(v[0]), "r"(v[1]) : "memory");
  else asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(at), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]) : "memory");
}
DEVICE void store_shared4(u32 at, const float* v) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(at), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]) : "memory");
}
// Four 8x8 matrices of 16-bit values; lanes 8j to 8j+7 give the addresses of matrix j's rows.
template <bool TRANSPOSED = false> DEVICE void store_matrices(u32 at, const u32* v) {
#define STORE(order)                                                                  \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" order ".shared.b16 [%0], {%1, %2, %3, %4};" \
               ::"r"(at), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]) : "memory")
  if constexpr (TRANSPOSED) STORE(".trans");
  else STORE("");
#undef STORE
}

// ---- Clusters, and their distributed shared memory (DSMEM)

// The DSMEM address of `at` in the cluster's CTA `rank`.
DEVICE u32 in_cta(u32 at, int rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(at), "r"(rank));
  return remote;
}
// Stores 16 bytes in a CTA of the cluster, and counts them on an mbarrier there.
DEVICE void send4(u32 remote, const float* v, u32 remote_barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(remote), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "r"(remote_barrier) : "memory");
}
DEVICE int load_from_cta(u32 remote) {
  int value;
  asm volatile("ld.shared::cluster.b32 %0, [%1];" : "=r"(value) : "r"(remote) : "memory");
  return value;
}
DEVICE float4 load4_from_cta(u32 remote) {
  float4 v;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(remote) : "memory");
  return v;
}
DEVICE void cta_sync() { asm volatile("bar.sync 0;" ::: "memory"); }
template <int WARPS> DEVICE void warps_sync(int barrier) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(32 * WARPS) : "memory"); }
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
// As cluster_arrive, with release semantics: those who wait see this thread's writes.
DEVICE void cluster_release() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// ---- Flags in global memory. After a barrier, one thread's release or acquire covers its whole CTA.

DEVICE void store_releasing(int* flag, int value) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}
DEVICE int load_acquiring(const int* flag) {
  int value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}
DEVICE void store_releasing(u64* flag, u64 value) {
  asm volatile("st.release.gpu.global.b64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}
DEVICE u64 load_acquiring(const u64* flag) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

// ---- Programmatic dependent launch (PDL): a kernel may start once the previous one triggers, and waits for its end.

DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
// In place of pdl_wait, if none of the previous kernel's results is read, and it triggers only after its own wait.
DEVICE void pdl_skip_wait() { __threadfence(); }  // drops stale lines from L1
DEVICE void pdl_trigger() { asm volatile("griddepcontrol.launch_dependents;"); }

// ---- mbarriers

DEVICE void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void barrier_arrive(u32 remote_barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote_barrier) : "memory");
}
DEVICE void barrier_arrive_here(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void barrier_arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
DEVICE void barrier_arrive_expecting_in_cta(u32 remote_barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(remote_barrier), "r"(bytes) : "memory");
}
DEVICE void barrier_wait(u32 barrier, int phase) {
  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}"
               ::"r"(barrier), "r"(phase) : "memory");
}
// As barrier_wait, for data that other CTAs sent.
DEVICE void barrier_wait_for_cluster(u32 barrier, int phase) {
  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1; @!p bra again;}"
               ::"r"(barrier), "r"(phase) : "memory");
}
DEVICE bool barrier_passed(u32 barrier, int phase) {
  u32 passed;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(passed) : "r"(barrier), "r"(phase) : "memory");
  return passed;
}

// ---- cp.async: asynchronous copies of single values from global to shared memory

// at + count * stride in one instruction. In plain C++, or with a constant stride, the compiler splits pointers
// into halves, and spills.
DEVICE const char* offset_by(const char* at, u32 count, u32 stride) {
  asm volatile("{.reg .b32 low, high; mov.b64 {low, high}, %0; mad.lo.cc.u32 low, %1, %2, low;"
               " madc.hi.u32 high, %1, %2, high; mov.b64 %0, {low, high};}" : "+l"(at) : "r"(count), "r"(stride));
  return at;
}

// Unless `exists`, it touches nothing and gives 0. It has no branch, so that many can be in flight.
DEVICE u32 load_word(const char* at, bool exists) {
  u32 word = 0;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.b32 %0, [%1];}" : "+r"(word) : "l"(at), "r"(u32(exists)) : "memory");
  return word;
}

DEVICE void copy_float(u32 to, const char* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}
DEVICE void copy_vector(u32 to, const char* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
// Copies `bytes` bytes, and fills the rest of the 16 with zeros.
DEVICE void copy_bytes(u32 to, const char* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
// As copy_vector, where later copies want the neighbouring bytes: through L1, and L2 fetches 256 bytes.
DEVICE void copy_cached_vector(u32 to, const char* from) {
  asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
// As arrive_after_copies, but on top of the barrier's count of arrivals.
DEVICE void hold_until_copied(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// These prefetch the whole line.
DEVICE void pull_into_l2(const char* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
DEVICE void pull_into_l1(const char* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at) : "memory"); }

// ---- TMA. A box is named by its first element, innermost axis first.

struct Box { int x, y, z; };

// L2's cache policies. Python reads these codes from here.
constexpr u64 EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12F0000000000000;

// Edits a tensor map in global memory: where its matrix starts, and the bytes from one row to the next.
DEVICE void point_map(TensorMap& map, const char* data, u64 pitch) {
  asm volatile("tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;"
               " tensormap.replace.tile.global_stride.global.b1024.b64 [%0], 0, %2;"
               ::"l"(&map), "l"(data), "l"(pitch) : "memory");
}
// TMA sees an edited tensor map only after these two.
DEVICE void release_maps() { asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory"); }
DEVICE void acquire_map(const TensorMap& map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(&map) : "memory");
}
DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
DEVICE void tma_load_bulk(u32 to, const char* from, int bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}
DEVICE void tma_load(u32 to, const TensorMap& map, Box box, u32 barrier, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4}], [%5], %6;"
               ::"r"(to), "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(barrier), "l"(policy) : "memory");
}
// Writes the box, and counts its bytes on the mbarrier, at the same addresses in every CTA of the mask.
DEVICE void tma_load_multicast(u32 to, const TensorMap& map, Box box, u32 barrier, u64 policy, u16 cta_mask) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
               ::"r"(to), "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(barrier), "h"(cta_mask), "l"(policy) : "memory");
}
DEVICE void tma_store(const TensorMap& map, Box box, u32 from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
               " cp.async.bulk.commit_group;"
               ::"l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(from) : "memory");
}
// For a tensor map with four axes. The box's coordinates are x, `second`, y, z.
DEVICE void tma_store(const TensorMap& map, Box box, int second, u32 from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
               " cp.async.bulk.commit_group;"
               ::"l"(&map), "r"(box.x), "r"(second), "r"(box.y), "r"(box.z), "r"(from) : "memory");
}
DEVICE void tma_reduce_add(const TensorMap& map, Box box, int second, u32 from) {
  asm volatile("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
               " cp.async.bulk.commit_group;"
               ::"l"(&map), "r"(box.x), "r"(second), "r"(box.y), "r"(box.z), "r"(from) : "memory");
}
DEVICE void tma_reduce_add(const TensorMap& map, Box box, u32 from) {
  asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], [%4];"
               " cp.async.bulk.commit_group;"
               ::"l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(from) : "memory");
}
// Returns once all but this thread's last PENDING stores have read their shared memory.
template <int PENDING> DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
// Orders ordinary accesses to shared memory before those of TMA and wgmma, which use the async proxy.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Tensor cores. wgmma() itself depends on its N and is generated: see sources.py.

// One warp's 16x8 tile, summed over 8 values of k in TF32.
DEVICE void mma_tf32(float (&d)[4], const float (&a)[4], float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[3])),
        "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

// One warp's 16x8 tile, summed over 16 values of k in BF16 or FP16.
template <bool BF16> DEVICE void mma_16_bit(float* d, const u32* a, const u32* b) {
#define MMA(type)                                                                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (BF16) MMA("bf16");
  else MMA("f16");
#undef MMA
}

// One warp's 16x8 tile, summed over 32 values of k in e4m3. Hopper widens them to FP16 for this.
DEVICE void mma_fp8(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// One warp's 16x8 tile, summed over 4 values of k in FP64.
DEVICE void mma_fp64(double& d0, double& d1, double& d2, double& d3, double a0, double a1, double b) {
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(d0), "+d"(d1), "+d"(d2), "+d"(d3) : "d"(a0), "d"(a1), "d"(b));
}

// The low word of the wgmma descriptor of an operand in lines. It counts in units of 16 bytes. Its upper half says that
// an MN-major operand's next 64 rows lie 8192 bytes on; a K-major one ignores that.
DEVICE u32 descriptor(u32 at) { return (at & 0x3FFFF) >> 4 | 512 << 16; }
template <int N> DEVICE void pin(float (&registers)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}
template <int N> DEVICE void pin(u32 (&registers)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}
// A plain `= 0` is hoisted above the last use of the old value, which takes twice the registers.
DEVICE void clear(float& value) { asm volatile("mov.b32 %0, 0;" : "+f"(value)::"memory"); }
DEVICE void clear(u32& value) { asm volatile("mov.b32 %0, 0;" : "+r"(value)::"memory"); }
DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
