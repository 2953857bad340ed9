// Householder reflectors, as LAPACK's larfg.
#pragma once
#include "linalg/scalars.cuh"

// The matrix is first scaled to entries near 1. What is left of a column counts as 0 once its squares would underflow.
constexpr Real NEGLIGIBLE = sizeof(Real) == 8 ? 0x1p-900 : 0x1p-100;

// I - tau v v^H takes (alpha, x) to (beta, 0), where v = (1, x * scale) and `squares` is x^H x.
struct Reflector {
  Number beta, tau, scale;

  DEVICE Reflector(Number alpha, Real squares) : beta(as_number(real_part(alpha))), tau{}, scale{} {
    const Real all = real_part(conjugate(alpha) * alpha) + squares;
    if (all < NEGLIGIBLE || (squares == 0 && imaginary_part(alpha) == 0)) return;
    const Real length = -copysign(sqrt(all), real_part(alpha));
    beta = as_number(length), tau = (beta - alpha) / length, scale = as_number(1) / (alpha - beta);
  }
};
