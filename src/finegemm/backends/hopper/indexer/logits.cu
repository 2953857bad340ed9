// The indexer's logits: out[i, j] = scales[j] * sum over h of weights[i, h] * relu(q[i, h] . keys[j]).
//
// Keys take wgmma's M, and stream through a ring of stages. Each of WARPGROUPS consumer warpgroups keeps the heads of
// QUERIES queries as its N. One producer warp loads the keys. Three cleaning warps, or if PAGED the producer
// afterwards, store -inf where a row sees no key.
#include "indexer/scheduler.cuh"

constexpr int CONSUMER_WARPS = 4 * WARPGROUPS, CLEANING_WARPS = PAGED ? 1 : 3;
constexpr int BLOCK_N = QUERIES * HEADS, PARTS = BLOCK_N / WGMMA_N, LANES_PER_QUERY = 4 / QUERIES;
constexpr int KEY_BYTES = STAGE_KEYS * 128, QUERY_BYTES = BLOCK_N * 128;

// Shared memory holds each warpgroup's queries, each stage's keys, each stage's scales, the barriers and a scratch.
constexpr int KEYS_AT = WARPGROUPS * QUERY_BYTES, SCALES_AT = KEYS_AT + STAGES * KEY_BYTES;
constexpr int BARRIERS_AT = SCALES_AT + STAGES * STAGE_KEYS * 4, SCRATCH_AT = BARRIERS_AT + STAGES * 16;
static_assert(SCRATCH_AT + 34 * 4 <= SHARED_BYTES && STAGE_KEYS == 64 && BOX_KEYS == 32);

// Every stage has two mbarriers:
//   full:  each lane of the producer arrives for its scales, and one once more, with the keys' bytes to expect.
//          It keeps the consumers off a stage until its data is there.
//   empty: each consumer warp arrives. It keeps the producer from overwriting a stage that is still being read.
struct Ring {
  const u32 base;
  int stage = 0, phase = 0;

  DEVICE u32 keys() const { return base + KEYS_AT + stage * KEY_BYTES; }
  DEVICE u32 scales() const { return base + SCALES_AT + stage * STAGE_KEYS * 4; }
  DEVICE u32 full() const { return base + BARRIERS_AT + stage * 16; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

// A stage is two boxes, each within one page. Unpaged keys are all one page.
DEVICE void load_keys(const Params& p, const Task& task, Ring& ring) {
  const int lane = lane_index();
  // The lanes look up the pages of 16 stages at a time, one round ahead.
  const auto look_up = [&](int stage) {
    const int index = divide(min((task.first_stage + stage) * STAGE_KEYS + lane * BOX_KEYS, p.keys - 1), p.page_keys);
    return PAGED ? load_clamped(element(p.table, 0, task.sequence, index), p.table_is_int64, 0, p.pages - 1) : 0;
  };
  int pages = 0, next_pages = look_up(0);
  ROLLED for (int stage = 0; stage < task.stages; ++stage, ring.advance()) {
    if (stage % 16 == 0) pages = next_pages, next_pages = look_up(stage + 16);
    barrier_wait(ring.empty(), ring.phase ^ 1);
    if (elect_one()) barrier_arrive_expecting(ring.full(), KEY_BYTES);
    UNROLL for (int box = 0; box < 2; ++box) {
      const int key = (task.first_stage + stage) * STAGE_KEYS + box * BOX_KEYS;
      const int page = PAGED ? __shfl_sync(~0u, pages, 2 * stage + box) : 0, slot = PAGED ? remainder(key, p.page_keys) : key;
      if (elect_one())
        tma_load(ring.keys() + box * BOX_KEYS * 128, p.key_map, {0, slot, page}, ring.full(), PAGED ? EVICT_FIRST : EVICT_NORMAL);
      copy_float(ring.scales() + (box * BOX_KEYS + lane) * 4, element(p.scales, page, 0, min(slot + lane, p.page_keys.value - 1)));
    }
    arrive_after_copies(ring.full());
  }
}

// A lane holds 2 of every 8 accumulator columns. The heads are ordered so that all of a lane's belong to one query.
DEVICE int query_of(int column) { return column % 8 / 2 / LANES_PER_QUERY; }
DEVICE int head_of(int column) { return column / 8 * 2 * LANES_PER_QUERY + column % (2 * LANES_PER_QUERY); }

// Called by a warpgroup. Zeros stand for the heads and bytes that the queries lack.
DEVICE void load_queries(const Params& p, const Task& task, int first_token, u32 to) {
  const int thread = threadIdx.x % 128, piece = thread % 8;
  UNROLL for (int i = 0; i < BLOCK_N / 16; ++i) {
    const int column = 16 * i + thread / 8, head = head_of(column);
    const int row = task.sequence * p.tokens.value + min(first_token + query_of(column), p.tokens.value - 1);
    const bool exists = head < p.heads && 16 * piece < p.head_bytes;
    copy_bytes(to + column * 128 + (piece ^ column % 8) * 16, exists ? element(p.q, row, head, 16 * piece) : p.q.data, 16 * exists);
  }
}

DEVICE void consume(const Params& p, const Task& task, Ring& ring, int warp) {
  const int lane = lane_index(), warpgroup = warp / 4, first_token = task.first_token + warpgroup * QUERIES;
  const u32 queries = ring.base + warpgroup * QUERY_BYTES;
  warps_sync<4>(1 + warpgroup);  // its four warps: all are done with the last task's queries
  load_queries(p, task, first_token, queries);

  const int token = first_token + query_of(2 * lane), row = task.sequence * p.tokens.value + min(token, p.tokens.value - 1);
  float weights[BLOCK_N / 4];
  UNROLL for (int i = 0; i < BLOCK_N / 4; ++i) {
    const int head = head_of(i / 2 * 8 + lane % 4 * 2 + i % 2);
    weights[i] = head < p.heads ? 0.5f * *reinterpret_cast<const float*>(element(p.weights, 0, row, head)) : 0;
  }
  // The lane has two keys of each stage, 8 apart.
  const Range range = range_of(p, task.sequence, token);
  const int in_stage = warp % 4 * 16 + lane / 4, first_key = task.first_stage * STAGE_KEYS + in_stage;
  const u32 seen = lane % LANES_PER_QUERY ? 0 : max(range.end - range.first, 0);
  u32 in_range = first_key - range.first;
  char* to = element(p.out, 0, row, first_key - range.in_column_0);

  wait_for_copies();
  fence_proxy_async();
  warps_sync<4>(1 + warpgroup);  // its four warps: all have written their part of the queries

  float scores[WGMMA_N / 2] = {};
  ROLLED for (int stage = 0; stage < task.stages; ++stage, ring.advance()) {
    barrier_wait(ring.full(), ring.phase);
    float sums[4] = {}, scales[2];
    UNROLL for (int part = 0; part < PARTS; ++part) {
      pin(sums), pin(scores);
      wgmma_begin();
      UNROLL for (int i = 0; i < 4; ++i)
        wgmma(scores, descriptor(ring.keys()) + 2 * i, descriptor(queries + part * WGMMA_N * 128) + 2 * i, i > 0);
      wgmma_commit();
      if (part == PARTS - 1) UNROLL for (int i = 0; i < 2; ++i) scales[i] = load_shared(ring.scales() + (in_stage + 8 * i) * 4);
      wgmma_wait<0>();
      pin(scores);
      if (part == PARTS - 1 && lane == 0) barrier_arrive_here(ring.empty());
      UNROLL for (int i = 0; i < WGMMA_N / 2; ++i)  // twice the relu: an addition issues faster than a maximum
        sums[i % 4] = fmaf(scores[i] + fabsf(scores[i]), weights[part * WGMMA_N / 4 + i / 4 * 2 + i % 2], sums[i % 4]);
    }
    float logits[2];
    UNROLL for (int i = 0; i < 2; ++i) logits[i] = sum_in_lanes<1, LANES_PER_QUERY>(sums[2 * i] + sums[2 * i + 1]) * scales[i];
    const auto store_as = [&](int type) {
      UNROLL for (int i = 0; i < 2; ++i) store_number(to + 8 * i * size_of(type), logits[i], type, in_range + 8 * i < seen);
      to += STAGE_KEYS * size_of(type), in_range += STAGE_KEYS;
    };
    p.out_type == FLOAT32 ? store_as(FLOAT32) : store_as(p.out_type);
  }
}

// A warp stores -inf in the columns from `first` to `end` of a row. The row's start is aligned to 16 bytes.
DEVICE void fill(const Params& p, int row, int first, int end) {
  const int lane = lane_index(), per_vector = 16 / size_of(p.out_type);
  const int first_whole = min(first + per_vector - 1 & -per_vector, end), end_whole = max(end & -per_vector, first_whole);
  const float least = __uint_as_float(0xFF800000);
  store_number(element(p.out, 0, row, first + lane), least, p.out_type, first + lane < first_whole);
  store_number(element(p.out, 0, row, end_whole + lane), least, p.out_type, end_whole + lane < end);
  const u32 word = p.out_type == FLOAT32 ? __float_as_uint(least) : pack_pair(least, least, p.out_type);
  ROLLED for (int column = first_whole + lane * per_vector; column < end_whole; column += 32 * per_vector)
    *reinterpret_cast<uint4*>(element(p.out, 0, row, column)) = {word, word, word, word};
}

DEVICE void clean(const Params& p, int cleaner) {
  ROLLED for (int row = cleaner * gridDim.x + blockIdx.x; row < p.rows; row += CLEANING_WARPS * gridDim.x) {
    const Range range = range_of(p, divide(row, p.tokens), remainder(row, p.tokens));
    fill(p, row, 0, range.end ? range.first - range.in_column_0 : 0);
    fill(p, row, range.end - range.in_column_0, p.columns);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, CTAS_PER_SM) void KERNEL_NAME(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Ring ring{shared_address(memory)};
  const int warp = warp_index();
  if (elect_one()) {
    if (warp == 0) prefetch_map(p.key_map);
    ROLLED for (Ring own{ring.base, warp}; own.stage < STAGES; own.stage += THREADS / 32)
      barrier_init(own.full(), 33), barrier_init(own.empty(), CONSUMER_WARPS);
    fence_barrier_init();
  }
  pdl_wait();
  Scheduler scheduler(p, reinterpret_cast<int*>(memory + SCRATCH_AT));  // its cta_sync() also covers the ring's init

  if (warp < CONSUMER_WARPS) {
    if constexpr (WARPGROUPS > 1) grow_registers<CONSUMER_REGISTERS>();
    scheduler.for_each_task(p, [&](const Task& task) { consume(p, task, ring, warp); });
    return;
  }
  if constexpr (WARPGROUPS > 1) shrink_registers<PRODUCER_REGISTERS>();
  if (warp == CONSUMER_WARPS) {
    scheduler.for_each_task(p, [&](const Task& task) { load_keys(p, task, ring); });
    if (p.triggers_pdl) pdl_trigger();
    wait_for_copies();
  }
  const int cleaner = warp + CLEANING_WARPS - THREADS / 32;
  if (p.cleans && cleaner >= 0) clean(p, cleaner);
}
