#pragma once
#include "common/params.cuh"

// The subpanel that a panel kernel factors: see backends/panels.py.
struct PanelParams {
  char* data;
  i64 pitch;
  char* mail;  // the mailbox; zero at first
  int rows, width, first_tag;
  int first_row;  // of the subpanel in its panel
};

struct LuParams : PanelParams {
  char* pivots;
  char* order;
  char* moves;  // for lu_follow.cu
};

struct QrParams : PanelParams {
  char* v;
  i64 v_pitch;
  char* tau;
  char* t;
};

// Columns are counted from the subpanel's first. The panel reaches from -left to `right`.
struct FollowParams {
  char* data;
  i64 pitch;
  char* moves;
  int width, left, solved, right;
};

struct TakeRowsParams {
  char* data;
  i64 pitch;
  char* order;
  char* top;
  int count, columns;
};

struct BoundParams {
  char* a;
  i64 row_stride, column_stride;
  char* x;  // column-major
  char* out;
  int rows, terms, count, cta_rows, conjugated;
};

struct SolveParams {
  char* lower;
  i64 lower_row_stride, lower_column_stride;
  char* b;
  i64 b_row_stride, b_column_stride;
  int side, columns;
};

struct ChaseParams {
  char* band;
  char* finished;  // each sweep's count of steps; zero at first
  char* reflectors;  // if they are wanted
  i64 pitch;
  int side;
};

struct SecularParams {
  char* poles;
  char* weights;
  char* offsets;
  int side, roots;  // of one equation, and of all
};

struct BisectParams {
  char* diagonal;
  char* squares;  // of the entry left of each of the diagonal's; the first is 0
  char* radius;   // above every eigenvalue's magnitude
  char* values;
  int side;
};
