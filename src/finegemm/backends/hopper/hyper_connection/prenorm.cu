// out = A B^T in TF32, and each row's sum of squares, for a BF16 A and an FP32 B of up to BLOCK_N rows.
//
// The grid is (tiles of block_m rows, CTAs of a cluster, splits). Each CTA takes a run of K steps, and its warps take
// turns at those, each with stages of its own. Sums are added in the order of the warps, then of the cluster's CTAs.
#include "common/numbers.cuh"
#include "variant.cuh"

// A stage has a K step of 64: one box of A, and two of B.
constexpr int A_BYTES = MOST_BLOCK_M * 128, B_BYTES = BLOCK_N * 128, STAGE_BYTES = A_BYTES + 2 * B_BYTES;
constexpr int BARRIERS_AT = WARPS * STAGES * STAGE_BYTES;
// In the end a warp's stages hold its sums: for each row the products, then a quad (four floats) with the squares.
constexpr int QUADS = BLOCK_N / 4 + 1, PITCH = 4 * QUADS, WARP_FLOATS = STAGES * STAGE_BYTES / 4;
static_assert(BARRIERS_AT + WARPS * STAGES * 8 <= SHARED_BYTES && MOST_BLOCK_M * PITCH <= WARP_FLOATS);

struct Sums {
  float products[MOST_BLOCK_M / 16][BLOCK_N / 8][4] = {}, squares[MOST_BLOCK_M / 16][2] = {};

  // The order of k is free, so each lane takes whole vectors, and the same k of both operands.
  DEVICE void add(u32 stage, int rows) {
    const int line = lane_index() / 4, quarter = lane_index() % 4;
    const auto load = [&](u32 lines, int piece, float* to) {
      reinterpret_cast<float4&>(*to) = load_shared4(lines + line * 128 + (piece ^ line) * 16);
    };
    UNROLL for (int half = 0; half < 2; ++half) {
      alignas(16) float b[BLOCK_N / 8][8];
      UNROLL for (int n = 0; n < BLOCK_N / 8; ++n) {
        UNROLL for (int i = 0; i < 2; ++i)
          load(stage + A_BYTES + quarter / 2 * B_BYTES + 8 * n * 128, quarter % 2 * 4 + 2 * half + i, b[n] + 4 * i);
        UNROLL for (float& value : b[n]) value = round_to_tf32(value);
      }
      UNROLL for (int m = 0; m < MOST_BLOCK_M / 16; ++m) {
        if (16 * m >= rows) break;
        alignas(16) float pairs[2][4];
        UNROLL for (int i = 0; i < 2; ++i) load(stage + (16 * m + 8 * i) * 128, 2 * quarter + half, pairs[i]);
        UNROLL for (int j = 0; j < 4; ++j) {
          float a[4];
          UNROLL for (int i = 0; i < 4; ++i) {
            const u32 pair = __float_as_uint(pairs[i % 2][j]);
            a[i] = __uint_as_float(i < 2 ? pair << 16 : pair & 0xFFFF0000);
            squares[m][i % 2] = fmaf(a[i], a[i], squares[m][i % 2]);
          }
          UNROLL for (int n = 0; n < BLOCK_N / 8; ++n) mma_tf32(products[m][n], a, b[n][2 * j], b[n][2 * j + 1]);
        }
      }
    }
  }

  DEVICE void leave_in(float* sums) const {
    UNROLL for (int m = 0; m < MOST_BLOCK_M / 16; ++m)
      UNROLL for (int i = 0; i < 2; ++i) {
        float* const row = sums + (16 * m + 8 * i + lane_index() / 4) * PITCH;
        UNROLL for (int j = 0; j < BLOCK_N / 4; ++j) row[j / 2 * 8 + lane_index() % 4 * 2 + j % 2] = products[m][j / 2][2 * i + j % 2];
        const float square = sum_in_lanes<1, 4>(squares[m][i]);
        if (lane_index() % 4 == 0) row[BLOCK_N] = square;
      }
  }
};

template <int MOST, class Load> DEVICE float4 sum_of(int count, Load load) {
  float4 terms[MOST] = {}, sum = {};
  UNROLL for (int i = 0; i < MOST; ++i) if (i < count) terms[i] = load(i);
  UNROLL for (const float4& term : terms) sum.x += term.x, sum.y += term.y, sum.z += term.z, sum.w += term.w;
  return sum;
}

// The tile's quads are numbered row by row.
DEVICE void store_quad(const Params& p, int split, int top, int index, float4 quad) {
  const int row = top + index / QUADS, column = index % QUADS * 4;
  const float values[] = {quad.x, quad.y, quad.z, quad.w};
  char* const to = element(p.out, split, row, column);
  if (column == BLOCK_N) *reinterpret_cast<float*>(element(p.squares, split, row, 0)) = quad.x;
  else if (p.out_vectors) store_four(to, values, FLOAT32, column < p.columns);
  else UNROLL for (int i = 0; i < 4; ++i) store_number(to + i * p.out.column_stride, values[i], FLOAT32, column + i < p.columns);
}

extern "C" __global__ __launch_bounds__(32 * WARPS) void KERNEL_NAME(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) float memory[];
  const int warp = warp_index(), top = blockIdx.x * p.block_m, rows = min(p.rows - top, p.block_m);
  const int run = blockIdx.z * gridDim.y + blockIdx.y;
  const int first_k = first_of(p.runs, run) + warp, end_k = first_of(p.runs, run + 1);
  const TensorMap& a_map = rows < p.block_m ? p.a_maps.last : p.a_maps.whole;

  const auto stage_of = [&](int turn) { return shared_address(memory) + (warp * STAGES + turn % STAGES) * STAGE_BYTES; };
  // One lane of the warp arrives, with the bytes to expect. It keeps the warp off a stage until its data is there.
  const auto full = [&](int turn) { return shared_address(memory) + BARRIERS_AT + (warp * STAGES + turn % STAGES) * 8; };
  const auto load = [&](int turn) {
    const int k = first_k + turn * WARPS;
    if (k >= end_k || !elect_one()) return;
    barrier_arrive_expecting(full(turn), (rows + 2 * p.columns) * 128);
    tma_load(stage_of(turn), a_map, {64 * k, top, 0}, full(turn), EVICT_FIRST);
    UNROLL for (int i = 0; i < 2; ++i)
      tma_load(stage_of(turn) + A_BYTES + i * B_BYTES, p.b_map, {64 * k + 32 * i, 0, 0}, full(turn), EVICT_NORMAL);
  };

  if (elect_one()) {
    if (warp < 2) prefetch_map(warp ? p.b_map : a_map);
    UNROLL for (int turn = 0; turn < STAGES; ++turn) barrier_init(full(turn), 1);
    fence_barrier_init();
  }
  __syncwarp();  // the whole warp: its barriers exist
  pdl_wait();
  UNROLL for (int turn = 0; turn < STAGES; ++turn) load(turn);
  // The caller's splits beyond the grid's have an empty range of K, so they get zeros.
  ROLLED for (int split = gridDim.z + run; split < p.splits; split += gridDim.y * gridDim.z)
    ROLLED for (int i = threadIdx.x; i < rows * QUADS; i += 32 * WARPS) store_quad(p, split, top, i, {});
  Sums own;
  ROLLED for (int turn = 0; first_k + turn * WARPS < end_k; ++turn) {
    barrier_wait(full(turn), turn / STAGES % 2);
    own.add(stage_of(turn), rows);
    fence_proxy_async();
    __syncwarp();  // the whole warp: every lane has read the stage
    load(turn + STAGES);
  }
  if (p.triggers_pdl) pdl_trigger();

  own.leave_in(memory + warp * WARP_FLOATS);
  cta_sync();  // every thread: all warps have left their sums
  float4* const quads = reinterpret_cast<float4*>(memory);
  ROLLED for (int i = threadIdx.x; i < rows * QUADS; i += 32 * WARPS) {
    const float4 total = sum_of<WARPS>(WARPS, [&](int other) { return quads[other * WARP_FLOATS / 4 + i]; });
    if (gridDim.y == 1) store_quad(p, blockIdx.z, top, i, total);
    else quads[i] = total;
  }
  if (gridDim.y == 1) return;

  cluster_release(), cluster_wait();  // every thread of the cluster: each CTA has its total
  ROLLED for (int i = blockIdx.y + gridDim.y * threadIdx.x; i < rows * QUADS; i += gridDim.y * 32 * WARPS) {
    const auto of_cta = [&](int cta) { return load4_from_cta(in_cta(shared_address(quads + i), cta)); };
    store_quad(p, blockIdx.z, top, i, sum_of<MOST_CTAS>(gridDim.y, of_cta));
  }
  cluster_arrive(), cluster_wait();  // every thread of the cluster: no CTA exits while another reads its total
}
