// The AVX-512 intrinsics that kernels call, from Intel's descriptions, for emulated_avx512.py.
// Each takes the address of its result and of each operand. Kernels never mask these.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#define EACH_LANE(name, Result, parameters, value)                                                 \
  extern "C" void name(Result *out, parameters) {                                                  \
    for (unsigned i = 0; i < 64 / sizeof(Result); ++i)                                             \
      out[i] = value;                                                                              \
  }
#define LIST(...) __VA_ARGS__

template <typename T> T scale(T x, T exponent) {
  if (std::isinf(exponent) && std::isnan(x))
    return exponent > 0 ? exponent : 0;
  if (std::isnan(exponent) || std::isinf(exponent))
    return x * std::exp2(exponent);
  return std::scalbn(x, std::clamp<T>(std::floor(exponent), -9999, 9999));
}

/// Into [0.75, 1.5), with NaN for negative numbers.
template <typename T> T mantissa(T x) {
  if (std::isnan(x) || x < 0)
    return NAN;
  if (x == 0 || std::isinf(x))
    return 1;
  T fraction = std::scalbn(x, -std::ilogb(x));
  return fraction < 1.5 ? fraction : fraction / 2;
}

template <typename T> T range(T a, T b, bool larger) {
  if (issignaling(a) || issignaling(b))
    return a + b;
  if (a == b)
    return std::signbit(a) == larger ? b : a;
  return larger ? std::fmax(a, b) : std::fmin(a, b);
}

#define FOR_FLOATS(T, Bits, suffix, short_suffix)                                                  \
  EACH_LANE(mask_scalef_##suffix, T, LIST(T *x, T *exponent), scale(x[i], exponent[i]))            \
  EACH_LANE(mask_getexp_##suffix, T, T *x, std::logb(x[i]))                                        \
  EACH_LANE(mask_getmant_##suffix, T, T *x, mantissa(x[i]))                                        \
  EACH_LANE(mask_fixupimm_##suffix, T, T *x, std::isnan(x[i]) ? x[i] + x[i] : x[i])                \
  EACH_LANE(mask_range_##suffix, T, LIST(T *a, T *b, int *kind), range(a[i], b[i], *kind & 1))     \
  EACH_LANE(permvar_##short_suffix, T, LIST(T *table, Bits *at), table[at[i] % (64 / sizeof(T))])  \
  EACH_LANE(vpermi2var_##suffix, T, LIST(T *low, Bits *at, T *high),                               \
            (at[i] & 64 / sizeof(T) ? high : low)[at[i] % (64 / sizeof(T))])

FOR_FLOATS(float, uint32_t, ps, sf)
FOR_FLOATS(double, uint64_t, pd, df)

template <int Count, typename A, typename B> uint32_t products(A *a, B *b, unsigned group) {
  uint32_t total = 0;
  for (unsigned at = Count * group; at < Count * (group + 1); ++at)
    total += a[at] * b[at];
  return total;
}

EACH_LANE(pmaddw_d, uint32_t, LIST(int16_t *a, int16_t *b), products<2>(a, b, i))
EACH_LANE(pmaddubs_w, int16_t, LIST(uint8_t *a, int8_t *b),
          std::clamp<int32_t>(products<2>(a, b, i), INT16_MIN, INT16_MAX))
EACH_LANE(vpdpbusd, uint32_t, LIST(uint32_t *total, uint8_t *a, int8_t *b),
          total[i] + products<4>(a, b, i))

static float flushed(float x) {
  return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x;
}

static float addProduct(float total, uint32_t a, uint32_t b) {
  auto widened = [](uint32_t bits) { return flushed(std::bit_cast<float>(bits << 16)); };
  return flushed(std::fma(widened(a), widened(b), flushed(total)));
}

EACH_LANE(dpbf16ps, float, LIST(float *total, uint16_t *a, uint16_t *b),
          addProduct(addProduct(total[i], a[2 * i + 1], b[2 * i + 1]), a[2 * i], b[2 * i]))
