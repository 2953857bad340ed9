#pragma once
#include "common/params.cuh"

// As Integers in backends/emulator.py.
struct Integers {
  Matrices values;
  char* norms;
  char* balance;  // may be null
  int rows, columns, width;
};

struct SurveyParams {
  Integers x;
  char* largest;  // may be null
};

struct SplitParams {
  Integers x;
  char* residues;  // [modulus, K step, row, 128]
  Divisor tiles;   // along the axis that comes first in memory
  int count, k_steps, k_major;
  int vectors;  // 1: the rows are aligned vectors
  Modulus moduli[24];
};

// Two moduli p and q, which act as the one modulus pq. The period is the product of all moduli.
struct ModulusPair {
  u32 others;       // q and p, as its 16-bit halves
  u32 reciprocal;   // 2^27 / pq
  u32 cofactor[6];  // period / pq
};

struct RecombineParams {
  Matrices products;  // [modulus, row, column]
  Matrices out, addend;
  Integers a, b;
  Divisor quads_per_row;
  int count, negated;
  int out_vectors, addend_vectors;  // 1: any four neighbours from a multiple of 4 are aligned vectors
  u32 minus_period[6];
  ModulusPair pairs[12];
};
