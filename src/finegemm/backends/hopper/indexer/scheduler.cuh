// Which keys each row of the logits sees, and how the CTAs divide that work.
//
// A team's work is the stages of keys that any of its rows sees. Every CTA adds up the work of all teams, and takes an
// equal run of it. So nothing need be known on the host, or prepared by another kernel.
#pragma once
#include "common/numbers.cuh"
#include "variant.cuh"

constexpr int TEAM = WARPGROUPS * QUERIES;
constexpr int NOWHERE = 1 << 30;

// The keys that a row sees. Whatever the starts and ends hold, these keys exist and have a column.
struct Range { int first = NOWHERE, end = 0, in_column_0 = 0; };

DEVICE Range range_of(const LogitsParams& p, int sequence, int token) {
  const int known = min(token, p.tokens.value - 1);
  const int start = PAGED ? 0 : load_clamped(element(p.starts, 0, sequence, known), p.starts_is_int64, -NOWHERE, p.keys);
  const int end = load_clamped(element(p.ends, 0, sequence, known), p.ends_is_int64, 0, NOWHERE);
  const int in_column_0 = p.windowed ? start : 0, later_tokens = p.staggered ? p.tokens.value - 1 - token : 0;
  const Range range{max(start, 0), min(min(end - later_tokens, p.keys), in_column_0 + p.columns), in_column_0};
  return token == known && range.first < range.end ? range : Range();
}

struct Task {
  int sequence, first_token;  // of the team
  int first_stage, stages;

  DEVICE int cost() const { return stages ? TEAM_COST + stages : 0; }
};

// A team's whole task, worked out by one thread or by a warp together.
template <int LANES> DEVICE Task task_of(const LogitsParams& p, int team) {
  const int sequence = divide(team, p.teams_per_sequence), first_token = remainder(team, p.teams_per_sequence) * TEAM;
  Range all;
  UNROLL for (int i = 0; i < TEAM; i += LANES) {
    const Range own = range_of(p, sequence, first_token + min(i + lane_index() % LANES, TEAM - 1));
    all.first = min(all.first, own.first), all.end = max(all.end, own.end);
  }
  if (LANES > 1) all.first = __reduce_min_sync(~0u, all.first), all.end = __reduce_max_sync(~0u, all.end);
  const int first_stage = all.first / STAGE_KEYS;
  return {sequence, first_token, first_stage, max((all.end + STAGE_KEYS - 1) / STAGE_KEYS - first_stage, 0)};
}

struct Scheduler {
  int team, skipped, length;  // the CTA's run starts `skipped` units into that team's work

  // Every thread of the CTA calls this. `scratch` has room for 34 ints.
  DEVICE Scheduler(const LogitsParams& p, int* scratch) {
    const int lane = lane_index(), warp = threadIdx.x / 32, first_team = threadIdx.x * p.teams_per_thread;
    int own = 0;
    ROLLED for (int i = first_team; i < min(first_team + p.teams_per_thread, p.teams); ++i) own += task_of<1>(p, i).cost();
    const int up_to_own = running_sum(own);
    if (lane == 31) scratch[warp] = up_to_own;
    cta_sync();  // every thread: all warps have left their sums

    const int of_warp = lane < THREADS / 32 ? scratch[lane] : 0;
    const int before = __reduce_add_sync(~0u, lane < warp ? of_warp : 0) + up_to_own - own;
    const u32 total = __reduce_add_sync(~0u, of_warp);
    const Runs runs{int(total / gridDim.x), int(total % gridDim.x)};
    const int start = first_of(runs, blockIdx.x);
    if (before <= start && start < before + own) scratch[32] = first_team, scratch[33] = start - before;
    cta_sync();  // every thread: the one in whose teams the run starts has said so

    length = first_of(runs, blockIdx.x + 1) - start;
    team = length ? early(scratch[32]) : p.teams, skipped = early(scratch[33]);
  }

  // Called by a whole warp.
  template <class Visit> DEVICE void for_each_task(const LogitsParams& p, Visit visit) {
    ROLLED for (; team < p.teams && -skipped < length; ++team) {
      const Task whole = task_of<32>(p, team);
      const int first = max(skipped - TEAM_COST, 0), end = min(skipped + length - TEAM_COST, whole.stages);
      skipped -= whole.cost();
      if (first < end) visit(Task{whole.sequence, whole.first_token, whole.first_stage + first, end - first});
    }
  }
};
