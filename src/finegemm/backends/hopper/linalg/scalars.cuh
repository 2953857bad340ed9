// The factorizations' Number: a Real, or a Complex of two. variant.cuh names Real, and says which.
#pragma once
#include "variant.cuh"

struct alignas(2 * sizeof(Real)) Complex { Real re, im; };

DEVICE Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
DEVICE Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
DEVICE Complex operator-(Complex a) { return {-a.re, -a.im}; }
DEVICE Complex operator*(Complex a, Real b) { return {a.re * b, a.im * b}; }
DEVICE Complex operator*(Complex a, Complex b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
DEVICE Complex operator/(Complex a, Real b) { return {a.re / b, a.im / b}; }
// Smith's algorithm, in which no square can overflow.
DEVICE Complex operator/(Complex a, Complex b) {
  if (fabs(b.re) < fabs(b.im)) a = {a.im, -a.re}, b = {b.im, -b.re};
  const Real ratio = b.im / b.re, divisor = b.re + b.im * ratio;
  return {(a.re + a.im * ratio) / divisor, (a.im - a.re * ratio) / divisor};
}

// a * b + c.
DEVICE Real fused(Real a, Real b, Real c) { return fma(a, b, c); }
DEVICE Complex fused(Complex a, Complex b, Complex c) {
  return {fma(a.re, b.re, fma(-a.im, b.im, c.re)), fma(a.re, b.im, fma(a.im, b.re, c.im))};
}

DEVICE Real conjugate(Real a) { return a; }
DEVICE Complex conjugate(Complex a) { return {a.re, -a.im}; }
DEVICE Real real_part(Real a) { return a; }
DEVICE Real real_part(Complex a) { return a.re; }
DEVICE Real imaginary_part(Real) { return 0; }
DEVICE Real imaginary_part(Complex a) { return a.im; }
// The measure by which LAPACK chooses pivots.
DEVICE Real magnitude(Real a) { return fabs(a); }
DEVICE Real magnitude(Complex a) { return fabs(a.re) + fabs(a.im); }

DEVICE Real from_lane(Real a, int lane) { return __shfl_sync(~0u, a, lane); }
DEVICE Complex from_lane(Complex a, int lane) { return {from_lane(a.re, lane), from_lane(a.im, lane)}; }

template <bool COMPLEX> struct NumberOf { using Type = Real; };
template <> struct NumberOf<true> { using Type = Complex; };
using Number = NumberOf<IS_COMPLEX>::Type;
constexpr int PARTS = 1 + IS_COMPLEX;

// Never write Number{real}: within a conditional expression, NVRTC 13 leaves the imaginary part undefined.
template <class T = Number> DEVICE T as_number(Real real) {
  if constexpr (IS_COMPLEX) return T{real, 0};
  else return real;
}

// Numbers in shared memory, which are read as vectors, and travel between CTAs as their real and imaginary parts.
template <int COUNT> union alignas(16) Line {
  Number numbers[COUNT];
  Real parts[COUNT * PARTS];
};

DEVICE Number& entry(char* matrix, i64 pitch, int row, int column) {
  return reinterpret_cast<Number*>(matrix + row * pitch)[column];
}
