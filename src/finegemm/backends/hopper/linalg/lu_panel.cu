// LU with partial pivoting of a subpanel of up to WIDTH columns. Rows stay with their threads, which only keep track of
// the position that LAPACK's swaps would give them.
//
// For each column, every CTA posts its best candidate for the pivot to global memory: first its magnitude (the "bid"),
// then its row once that is updated. Every CTA reads all bids, picks the same winner, and fetches the winner's row.
#include "linalg/lu_rows.cuh"
#include "linalg/mail.cuh"

constexpr int WARPS = THREADS / 32, ROW_PARTS = WIDTH * PARTS, NO_ROW = 0x7FFFFFFF;

struct Mailbox {
  Packet bids[2][MOST_CTAS], rows[2][MOST_CTAS][ROW_PARTS];
};
static_assert(sizeof(Mailbox) <= MAILBOX_BYTES);

// A bid has a magnitude's bits. Its note is the row's position, times 256, plus its CTA. NaN wins, and of equals the
// first. Every instruction from one bid to the next is on the kernel's critical path, so none of this branches.
static_assert(MOST_CTAS <= 256);

DEVICE u32 upper_half(const Packet& bid) { return sizeof(Real) == 8 ? bid.bits >> 32 : 0; }
DEVICE u64 magnitude_bits(const Packet& bid) { return u64(upper_half(bid)) << 32 | u32(bid.bits); }

DEVICE Packet better(const Packet& a, const Packet& b) {
  const bool first = (magnitude_bits(a) > magnitude_bits(b)) | ((magnitude_bits(a) == magnitude_bits(b)) & (a.note < b.note));
  return {first ? a.bits : b.bits, first ? a.note : b.note, a.tag};
}

DEVICE Packet best_in_warp(const Packet& bid) {
  const u32 upper = sizeof(Real) == 8 ? __reduce_max_sync(~0u, upper_half(bid)) : 0;
  const u64 best = u64(upper) << 32 | __reduce_max_sync(~0u, upper_half(bid) == upper ? u32(bid.bits) : 0);
  return {best, __reduce_min_sync(~0u, magnitude_bits(bid) == best ? bid.note : NO_ROW), bid.tag};
}

struct Shared {
  Line<WIDTH> offered, pivot_rows[2];  // slow warps still read one while the next arrives
  Packet bids[WARPS];
  int pivot_position;
};

// Sends the CTA's bid, and gives the position of the row that made it.
DEVICE int bid_for_cta(Shared& shared, Mailbox& mail, Packet bid) {
  bid = best_in_warp(bid);
  if (lane_index() == 0) shared.bids[threadIdx.x / 32] = bid;
  __syncthreads();  // every thread: all warps have bid, and have read the last pivot's position
  bid = best_in_warp(shared.bids[lane_index() % WARPS]);
  if (threadIdx.x == 0) post(&mail.bids[bid.tag & 1][blockIdx.x], bid);
  return bid.note >> 8;
}

DEVICE void offer_row(Shared& shared, Mailbox& mail, const Row& row, bool has_it, int tag) {
  if (!__any_sync(~0u, has_it)) return;
  if (has_it) UNROLL for (int i = 0; i < WIDTH; ++i) shared.offered.numbers[i] = row[i];
  __syncwarp();  // the whole warp: the row is there for all lanes to send
  UNROLL for (int first = 0; first < ROW_PARTS; first += 32) {
    const int i = first + lane_index();
    if (i < ROW_PARTS) post(&mail.rows[tag & 1][blockIdx.x][i], {bits_of(shared.offered.parts[i]), 0, tag});
  }
}

// Picks the winning bid and fetches its row. One warp does this.
DEVICE void fetch_pivot(Shared& shared, const Mailbox& mail, int column, int tag) {
  const int lane = lane_index();
  Packet bids[CTAS_PER_LANE], parts[(ROW_PARTS + 31) / 32];
  receive(bids, mail.bids[tag & 1], lane, gridDim.x - 1, tag);
  UNROLL for (int i = 1; i < CTAS_PER_LANE; ++i) bids[0] = better(bids[0], bids[i]);
  const u32 note = best_in_warp(bids[0]).note;
  if (lane == 0) shared.pivot_position = note / 256;
  receive(parts, mail.rows[tag & 1][note % 256], lane, ROW_PARTS - 1, tag);
  UNROLL for (int i = 0; i < (ROW_PARTS + 31) / 32; ++i) {
    const int part = lane + 32 * i;
    if (part < ROW_PARTS) shared.pivot_rows[column & 1].parts[part] = part < (WIDTH - column) * PARTS ? value_of(parts[i]) : 0;
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void KERNEL_NAME(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) char memory[];
  __shared__ Shared room;
  Shared& shared = kept(room);
  Mailbox& mail = *reinterpret_cast<Mailbox*>(p.mail);
  int* const order = reinterpret_cast<int*>(p.order);
  const int start = blockIdx.x * THREADS + threadIdx.x;
  const bool exists = start < p.rows;
  const RowMover mover(p, memory);
  Row row;
  mover.load(row, exists ? start : -1);
  const int origin = exists ? order[start] : 0;
  int position = exists ? start : -1;
  __threadfence();  // the loads are done before any CTA can finish, and store over them

  const auto bid = [&](Number value, int column) {
    const bool competes = position >= column;
    return bid_for_cta(shared, mail, {competes ? bits_of(magnitude(value)) : 0, competes ? position * 256 + int(blockIdx.x) : NO_ROW, p.first_tag + column});
  };
  int offering = bid(row[0], 0);
  ROLLED for (int column = 0; column < p.width; ++column) {
    offer_row(shared, mail, row, position == offering, p.first_tag + column);
    if (threadIdx.x < 32) fetch_pivot(shared, mail, column, p.first_tag + column);
    __syncthreads();  // every thread: the pivot's row and position are there, and the bids and the offer are read
    const Line<WIDTH>& pivot_row = shared.pivot_rows[column & 1];
    const int pivot_position = shared.pivot_position;
    position = position == pivot_position ? column : position == column ? pivot_position : position;

    const bool below = position > column && magnitude(pivot_row.numbers[0]) != 0;
    const Number factor = below ? row[0] / pivot_row.numbers[0] : Number{};
    if (column + 1 < p.width) offering = bid(fused(-factor, pivot_row.numbers[1], row[1]), column + 1);
    eliminate(row, factor, pivot_row, below ? factor : row[0]);
    if (start == THREADS - 1) reinterpret_cast<int*>(p.pivots)[column] = p.first_row + pivot_position;
  }

  mover.store(row, position);
  int* const moves = reinterpret_cast<int*>(p.moves);
  if (exists) order[position] = origin;
  if (exists && position < p.width) moves[position] = start;
  if (start < p.width) moves[WIDTH + start] = position;
}
