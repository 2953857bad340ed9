// The groups' sizes, which only the device reads. Whatever the memory holds, the spans lie within the axis and
// do not overlap: an entry is clamped, and an end before an earlier one makes its group empty.
#pragma once
#include "numbers.cuh"
#include "params.cuh"

struct Span { int start, size; };

DEVICE int entry_of(const Groups& groups, int group) {
  return load_clamped(groups.data + group * groups.stride, groups.wide, 0, groups.limit);
}

// Where a group's blocks of 128 start when they restart at each group, as in base/groups.py.
DEVICE int first_block(int group, int start) { return start / 128 + group; }

// A whole warp goes through the groups, 32 at a time. After cumulative ends comes one more span: the rest of the axis.
struct GroupScan {
  const Groups& groups;
  int first = -32, end_so_far = 0;
  Span span;  // of this lane's group

  DEVICE GroupScan(const Groups& groups) : groups(groups) {
    ROLLED for (int i = 16 * lane_index(); i < groups.count; i += 16 * 32) pull_into_l1(groups.data + i * groups.stride);
  }

  DEVICE int group() const { return first + lane_index(); }

  // Moves on to the next 32, unless all of the first `count` are done.
  DEVICE bool advance(int count) {
    first += 32;
    if (first >= count) return false;
    if (!groups.cumulative) {
      span = {0, group() < groups.count ? entry_of(groups, group()) : 0};
      return true;
    }
    const int entry = group() < groups.count ? entry_of(groups, group()) : groups.limit;
    const int end = running_largest(max(entry, end_so_far)), end_before = __shfl_up_sync(~0u, end, 1);
    span.start = lane_index() ? end_before : end_so_far, span.size = end - span.start;
    end_so_far = __shfl_sync(~0u, end, 31);
    return true;
  }
};
