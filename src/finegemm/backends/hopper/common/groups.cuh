// Reads the groups' sizes, which the host never sees. Whatever the memory holds, the spans lie within the axis and do
// not overlap: an entry is clamped, and an end before an earlier one makes its group empty.
#pragma once
#include "common/numbers.cuh"
#include "common/params.cuh"

// A group's range along the axis. Its last rows may be padding, which is stored as zeros and not multiplied.
struct Span { int start, size, padding; };

DEVICE int entry_of(const Groups& groups, int group) {
  return load_clamped(groups.data + group * groups.stride, groups.is_int64, 0, groups.limit);
}

// Or -1, if the slot has none.
DEVICE int expert_of(const Groups& slots, int slot) {
  const int id = slot < slots.limit ? load_clamped(slots.data + slot * slots.stride, slots.is_int64, -1, slots.count) : -1;
  return id < slots.count ? id : -1;
}

// The index of a group's first scale block, if the scale blocks of 128 restart at each group, as in base/groups.py.
DEVICE int first_scale_block(int group, int start) { return start / 128 + group; }

// A warp scans the groups, one in each lane. If `with_rest`, one more span follows the last end: the rest of the axis.
struct GroupScan {
  const Groups& groups;
  const int count;
  int first = -32, end_so_far = 0;
  int group;  // this lane's
  Span span;

  DEVICE GroupScan(const Groups& groups, bool with_rest = false) : groups(groups), count(groups.count + with_rest) {
    if (groups.form != SLOTS) ROLLED for (int i = 16 * lane_index(); i < groups.count; i += 16 * 32) pull_into_l1(groups.data + i * groups.stride);
  }

  DEVICE bool has_last_group() const { return first + 32 >= (groups.form == SLOTS ? groups.limit : groups.count); }

  // Moves on to the next 32 groups. False once all are done.
  DEVICE bool advance() {
    first += 32, group = first + lane_index();
    if (groups.form == SLOTS) {
      span = {group, 0, 0}, group = expert_of(groups, group), span.size = group >= 0;
      return first < groups.limit;
    }
    if (first >= count) return false;
    const int past_the_last = group < count ? groups.limit : 0;
    const int given = group < groups.count ? entry_of(groups, group) : past_the_last;
    span = {0, given, 0};
    if (groups.form == COUNTS) return true;

    const u32 entry = divide(given + groups.alignment.value - 1, groups.alignment) * groups.alignment.value;
    const auto join = [&](u32 a, u32 b) { return min(groups.form == SIZES ? a + b : max(a, b), u32(groups.limit)); };
    const int end = join(running(join(entry, 0), join), end_so_far), end_before = __shfl_up_sync(~0u, end, 1);
    span.start = lane_index() ? end_before : end_so_far, span.size = end - span.start;
    if (groups.form == ENDS) span.padding = end - max(given, span.start);
    end_so_far = __shfl_sync(~0u, end, 31);
    return true;
  }
};

// As GroupScan, for a label on each row. Each lane looks at one run of `alignment` rows. Neighbouring runs of one group
// make one span, which the last run's lane holds. Runs of no group get the number after the last group's.
struct LabelScan {
  static constexpr int PROBES = 8;  // labels read in a run, to find about where its padding starts
  const Groups& groups;
  u32 next_row = 0;
  int group;
  Span span;

  DEVICE LabelScan(const Groups& groups, bool) : groups(groups) {}

  DEVICE bool has_last_group() const { return next_row >= groups.limit; }

  DEVICE bool advance() {
    if (has_last_group()) return false;
    const int lane = lane_index(), run = groups.alignment.value, gap = (run + PROBES - 1) / PROBES;
    const int top = min(next_row + u64(lane) * run, u64(groups.limit)), room = min(run, groups.limit - top);
    int rows = 0;
    group = groups.count;
    UNROLL for (int i = 0; i < PROBES; ++i) {
      const char* const at = groups.data + min(top + i * gap, groups.limit - 1) * groups.stride;
      const int label = load_clamped(at, groups.is_int64, -1, groups.count);
      if (i == 0 && room > 0 && label >= 0) group = label;
      if (label >= 0 && i * gap < room) rows = min((i + 1) * gap, room);
    }

    const int group_before = __shfl_up_sync(~0u, group, 1);
    const u32 heads = __ballot_sync(~0u, lane == 0 || group != group_before);
    const int head = 31 - __clz(heads & ~0u >> (31 - lane));
    // The last span may go on past these runs, so the next round starts with it, unless it fills this round.
    const int lanes = heads == 1 ? 32 : 31 - __clz(heads);
    const bool is_tail = lane < lanes && (lane == 31 || heads >> (lane + 1) & 1);
    span.start = __shfl_sync(~0u, top, head), span.size = is_tail ? top + room - span.start : 0;
    span.padding = is_tail && group < groups.count ? room - rows : 0;
    next_row = __shfl_sync(~0u, top + room, lanes - 1);
    UNROLL for (int i = 0; i < PROBES; i += 2)  // prefetches the next round's labels, or a tile would wait for them
      pull_into_l1(groups.data + min(next_row + u64(lane) * run + i * gap, u64(groups.limit - 1)) * groups.stride);
    return true;
  }
};
