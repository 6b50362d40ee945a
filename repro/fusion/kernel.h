// The fixed part of every fused kernel. source.py puts constants before it, and a function `run` after it.
// NVRTC compiles that with no other header. So does a C++ compiler, for the tests: a CPU runs each
// EACH_THREAD for all threads of a block in turn.
//
// No tensor of a fused call spans 2^31 elements, so offsets are 32 bits wide.
#pragma once

#ifdef __CUDACC_RTC__
#define FUNCTION __device__ __forceinline__
#define MATH(name) ::name
#define UNROLL _Pragma("unroll")
#define ONE_BY_ONE _Pragma("unroll 1")
#define BY_FOURS _Pragma("unroll 4")
#define SELDOM_CALLED __device__ __noinline__
#define SHARED __shared__
#define BARRIER __syncthreads()
#define EACH_THREAD for (unsigned thread = threadIdx.x, me = 0, once = 1; once; once = 0)
constexpr int kCopies = 1;  // of a thread's variables; `me` is this thread's
#else
#define FUNCTION inline
#define MATH(name) __builtin_##name
#define UNROLL
#define ONE_BY_ONE
#define BY_FOURS
#define SELDOM_CALLED
#define SHARED
#define BARRIER
#define EACH_THREAD for (unsigned thread = 0, me = 0; thread < kThreads; me = ++thread)
constexpr int kCopies = kThreads;
#endif

// A thread has kItems items. An item is kWidth neighbours along the innermost axis.
#define EACH_ITEM UNROLL for (int u = 0; u < kItems; ++u)
#define EACH_VALUE EACH_ITEM UNROLL for (int v = 0; v < kWidth; ++v)

namespace fused {

template <class To, class From>
FUNCTION To bits_as(From from) {
  union {
    From from;
    To to;
  } both{from};
  return both.to;
}

// Rounding, as torch does after each call. Every value is held as a float or a double.
FUNCTION float float32(float x) { return x; }
FUNCTION double float64(double x) { return x; }
FUNCTION float boolean(float x) { return x != 0; }

FUNCTION float bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.f));
  return bits_as<float>(pair);
#else
  const unsigned bits = bits_as<unsigned>(x);
  return bits_as<float>(x != x ? 0x7fc00000u : (bits + 0x7fffu + (bits >> 16 & 1)) & 0xffff0000u);
#endif
}

#ifdef __CUDACC_RTC__
FUNCTION unsigned short half_bits(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

FUNCTION float from_half(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

FUNCTION float rsqrt(float x) { return rsqrtf(x); }

// These two flush subnormal numbers to zero.
FUNCTION float quick_exp(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.4426950408889634f));
  return x;
}

FUNCTION float quick_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
FUNCTION unsigned short half_bits(float x) { return bits_as<unsigned short>(static_cast<_Float16>(x)); }
FUNCTION float from_half(unsigned short bits) { return bits_as<_Float16>(bits); }
FUNCTION float rsqrt(float x) { return 1 / MATH(sqrtf)(x); }
FUNCTION float quick_exp(float x) { return MATH(expf)(x); }
FUNCTION float quick_inverse(float x) { return 1 / x; }
#endif

FUNCTION float float16(float x) { return from_half(half_bits(x)); }

// The functions that a formula may call, beside those above.
#define REAL_FUNCTION(name, function)                             \
  FUNCTION float name(float x) { return MATH(function##f)(x); } \
  FUNCTION double name(double x) { return MATH(function)(x); }
REAL_FUNCTION(abs, fabs)
REAL_FUNCTION(sqrt, sqrt)
REAL_FUNCTION(exp, exp)
REAL_FUNCTION(expm1, expm1)
REAL_FUNCTION(log, log)
REAL_FUNCTION(log1p, log1p)
REAL_FUNCTION(sin, sin)
REAL_FUNCTION(cos, cos)
REAL_FUNCTION(tanh, tanh)
REAL_FUNCTION(erf, erf)
FUNCTION float pow(float x, float y) { return MATH(powf)(x, y); }
FUNCTION float fma(float x, float y, float z) { return MATH(fmaf)(x, y, z); }
FUNCTION float fmax(float x, float y) { return MATH(fmaxf)(x, y); }
FUNCTION float fmin(float x, float y) { return MATH(fminf)(x, y); }
template <class T>
FUNCTION T where(bool condition, T x, T y) { return condition ? x : y; }

SELDOM_CALLED float quotient(float x, float y) { return x / y; }

// The steps of the compiler's own exact division, with one test of the range for all of a thread's values.
// Values with the same divisor then share its inverse.
FUNCTION void divide(float (&to)[kItems][kWidth], const float (&x)[kItems][kWidth], const float (&y)[kItems][kWidth]) {
  constexpr float kLeast = 0x1p-50f, kMost = 0x1p50f;
  bool are_usual = kCopies == 1;  // on a GPU
  EACH_VALUE {
    const float rough = quick_inverse(y[u][v]), inverse = fma(rough, fma(-y[u][v], rough, 1), rough);
    const float first = x[u][v] * inverse;
    to[u][v] = MATH(copysignf)(fma(inverse, fma(-y[u][v], first, x[u][v]), first), first);  // for a zero
    const bool is_zero_or_not_tiny = 2 * bits_as<unsigned>(x[u][v]) - 1 > 2 * bits_as<unsigned>(kLeast);
    are_usual &= is_zero_or_not_tiny & (abs(x[u][v]) < kMost) & (abs(y[u][v]) > kLeast) & (abs(y[u][v]) < kMost);
  }
  if (!are_usual) EACH_VALUE to[u][v] = quotient(x[u][v], y[u][v]);
}

// How each dtype lies in memory. A value has been rounded to it before it is stored.
struct bfloat16_bits {
  typedef unsigned short Bits;
  static FUNCTION float value(Bits x) { return bits_as<float>(unsigned{x} << 16); }
  static FUNCTION Bits bits(float x) { return bits_as<unsigned>(x) >> 16; }
};

struct float16_bits {
  typedef unsigned short Bits;
  static FUNCTION float value(Bits x) { return from_half(x); }
  static FUNCTION Bits bits(float x) { return half_bits(x); }
};

template <class Stored, class Held>
struct plain_bits {
  typedef Stored Bits;
  static FUNCTION Held value(Bits x) { return x; }
  static FUNCTION Bits bits(Held x) { return x; }
};
typedef plain_bits<float, float> float32_bits;
typedef plain_bits<double, double> float64_bits;
typedef plain_bits<bool, float> boolean_bits;

// Divides numbers below 2^31 with a multiplication and a shift.
struct Divisor {
  unsigned value, multiplier, shift;

  // Leaves the quotient in `number`, and returns the remainder.
  FUNCTION unsigned peel(unsigned& number) const {
    const unsigned quotient = ((static_cast<unsigned long long>(number) * multiplier >> 32) + number) >> shift;
    const unsigned remainder = number - quotient * value;
    number = quotient;
    return remainder;
  }
};

struct Params {
  void* data[kAccesses];
  union {
    float narrow;
    double wide;
  } number[kNumbers];
  int stride[kAccesses][kRank];  // in elements, the innermost axis first
  Divisor size[kRank];           // the innermost one in items
  Divisor lanes;                 // the threads side by side in a row, or in a tile of columns
  Divisor parts, tiles;          // of a sum: into which its depth is cut, and its width
  unsigned count;                // of the items or rows; of a sum, its depth
  unsigned chunk, width;         // of a sum: the depth of a part, and the items side by side that stay apart
  unsigned outputs;              // of a sum: the partial sums of each operand
  unsigned code[kCode];          // only for interpreter.h
};

// An item that lies outside is moved inside, so that only stores and sums need to test it.
struct Item {
  unsigned at[kRank];
  bool is_inside;

  FUNCTION void locate(const Params& p, unsigned index, int first_axis) {
    UNROLL for (int axis = first_axis; axis < kRank - 1; ++axis) at[axis] = p.size[axis].peel(index);
    at[kRank - 1] = index;
  }

  FUNCTION void anywhere(const Params& p, unsigned block, unsigned thread, int u, int items = kItems) {
    const unsigned index = (block * items + u) * kThreads + thread;
    is_inside = index < p.count;
    locate(p, is_inside ? index : 0, 0);
  }

  FUNCTION void in_row(const Params& p, unsigned block, unsigned thread, int u) {
    const unsigned row = block * (kThreads >> p.lanes.shift) + (thread >> p.lanes.shift);
    const unsigned column = u * p.lanes.value + (thread & (p.lanes.value - 1));
    is_inside = row < p.count && column < p.size[0].value;
    at[0] = column < p.size[0].value ? column : 0;
    locate(p, row < p.count ? row : 0, 1);
  }

  template <class T>
  FUNCTION T* address(const Params& p, int access, int inner_stride) const {
    int offset = static_cast<int>(at[0]) * kWidth * inner_stride;
    UNROLL for (int axis = 1; axis < kRank; ++axis) offset += static_cast<int>(at[axis]) * p.stride[access][axis];
    return static_cast<T*>(p.data[access]) + offset;
  }
};

template <class Type, bool kInPairs = (kWidth > 1)>
struct Vector {
  typedef typename Type::Bits Bits;
  alignas(sizeof(Bits) * kWidth < 16 ? sizeof(Bits) * kWidth : 16) Bits values[kWidth];

  FUNCTION auto get(int v) const { return Type::value(values[v]); }
  template <class T>
  FUNCTION void set(const T (&from)[kWidth]) {
    UNROLL for (int v = 0; v < kWidth; ++v) values[v] = Type::bits(from[v]);
  }
};

// Through whole words, a value takes one instruction.
template <>
struct Vector<bfloat16_bits, true> {
  alignas(2 * kWidth < 4 ? 4 : 2 * kWidth) unsigned pairs[(kWidth + 1) / 2];

  FUNCTION float get(int v) const { return bits_as<float>(v % 2 ? pairs[v / 2] & 0xffff0000u : pairs[v / 2] << 16); }
  FUNCTION void set(const float (&from)[kWidth]) {
    UNROLL for (int v = 0; v + 1 < kWidth; v += 2) pairs[v / 2] = bits_as<unsigned>(from[v]) >> 16 | bits_as<unsigned>(from[v + 1]);
  }
};

// An access is to one aligned vector, to values a stride apart, or to a single value for the whole item.
template <class Type, class T>
FUNCTION void load_vector(const Params& p, int access, const Item& item, T (&to)[kWidth]) {
  typedef typename Type::Bits Bits;
  const Vector<Type> vector = *reinterpret_cast<const Vector<Type>*>(item.address<Bits>(p, access, 1));
  UNROLL for (int v = 0; v < kWidth; ++v) to[v] = vector.get(v);
}

template <class Type, class T>
FUNCTION void load_strided(const Params& p, int access, const Item& item, T (&to)[kWidth]) {
  const auto* from = item.address<typename Type::Bits>(p, access, p.stride[access][0]);
  UNROLL for (int v = 0; v < kWidth; ++v) to[v] = Type::value(from[v * p.stride[access][0]]);
}

template <class Type, class T>
FUNCTION void load_single(const Params& p, int access, const Item& item, T (&to)[kWidth]) {
  const T value = Type::value(*item.address<typename Type::Bits>(p, access, 0));
  UNROLL for (int v = 0; v < kWidth; ++v) to[v] = value;
}

template <class Type, class T>
FUNCTION void store_vector(const Params& p, int access, const Item& item, const T (&from)[kWidth]) {
  typedef typename Type::Bits Bits;
  Vector<Type> vector;
  vector.set(from);
  if (item.is_inside) *reinterpret_cast<Vector<Type>*>(item.address<Bits>(p, access, 1)) = vector;
}

template <class Type, class T>
FUNCTION void store_strided(const Params& p, int access, const Item& item, const T (&from)[kWidth]) {
  auto* to = item.address<typename Type::Bits>(p, access, p.stride[access][0]);
  UNROLL for (int v = 0; v < kWidth && item.is_inside; ++v) to[v * p.stride[access][0]] = Type::bits(from[v]);
}

template <class Type, class T>
FUNCTION void store_single(const Params& p, int access, const Item& item, const T (&from)[kWidth]) {
  if (item.is_inside && item.at[0] == 0) *item.address<typename Type::Bits>(p, access, 0) = Type::bits(from[0]);
}

// Gives each thread of a row the total of all their sums, which are added pairwise.
template <class T>
FUNCTION void add_lanes(const Params& p, T (&sum)[kCopies]) {
  const unsigned lanes = p.lanes.value;
#ifdef __CUDACC_RTC__
  ONE_BY_ONE for (unsigned gap = (lanes < 32 ? lanes : 32) / 2; gap; gap /= 2) sum[0] += __shfl_xor_sync(~0u, sum[0], gap);
  if (lanes <= 32) return;
  SHARED T of_warp[kThreads / 32];
  BARRIER;
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum[0];
  BARRIER;
  sum[0] = 0;
  ONE_BY_ONE for (unsigned warp = 0; warp < lanes / 32; ++warp) sum[0] += of_warp[(threadIdx.x & ~(lanes - 1)) / 32 + warp];
#else
  for (unsigned gap = lanes / 2; gap; gap /= 2) {
    EACH_THREAD if (!(me & gap)) sum[me] = sum[me + gap] = sum[me] + sum[me + gap];
  }
#endif
}

// A thread's place in a sum. Its space is [slices, depth, width], and a block adds a part of the depth for a
// tile of the width. Where the sum folds, the innermost axis is summed too, and the space is [width, depth].
struct Walk {
  unsigned slice, part, first_column, lane, row, rows, depth, end;
  bool folds;

  FUNCTION void start(const Params& p, unsigned block, unsigned thread, bool sums_innermost) {
    folds = sums_innermost;
    first_column = p.tiles.peel(block) * p.lanes.value;
    part = p.parts.peel(block), slice = block;
    rows = kThreads, p.lanes.peel(rows);
    if (folds) {
      lane = thread / rows, row = thread % rows;  // the lanes are a power of two
    } else {
      row = thread, lane = p.lanes.peel(row);
    }
    end = (part + 1) * p.chunk < p.count ? (part + 1) * p.chunk : p.count;
    depth = row < rows && first_column + lane < p.width ? part * p.chunk + row : end;
  }

  FUNCTION void place(const Params& p, Item& item, int u) const {
    item.is_inside = depth + u * rows < end;
    const unsigned at = depth + (item.is_inside ? u * rows : 0), column = first_column + lane;
    item.locate(p, folds ? column * p.count + at : (slice * p.count + at) * p.width + column, 0);
  }
};

template <class T>
struct Sums {
  T sum[kWidth] = {};

  FUNCTION void add(const Item& item, const T (&values)[kWidth]) {
    UNROLL for (int v = 0; v < kWidth; ++v) sum[v] += item.is_inside ? values[v] : 0;
  }
  FUNCTION double total(int, int v) const { return sum[v]; }
};

// A thread sums the distances from its first value, so that a large mean costs the variance no digits.
template <class T>
struct Moments {
  T first[kWidth] = {}, sum[kWidth] = {}, squares[kWidth] = {};
  int count = 0;

  FUNCTION void add(const Item& item, const T (&values)[kWidth]) {
    if (!item.is_inside) return;
    UNROLL for (int v = 0; v < kWidth; ++v) {
      if (count == 0) first[v] = values[v];
      const T distance = values[v] - first[v];
      sum[v] += distance, squares[v] = fma(distance, distance, squares[v]);
    }
    ++count;
  }

  FUNCTION double total(int power, int v) const {
    const double x = first[v];
    return power == 0 ? sum[v] + count * x : squares[v] + x * (2.0 * sum[v] + count * x);
  }
};

// Writes a block's sums to `partial`, which is [output, slice, width, part].
template <class Totals>
FUNCTION void store_partial(const Params& p, const Walk (&walks)[kCopies], const Totals (&totals)[kCopies], int width, int which,
                            void* partial, int output, double* shared) {
  const int kept = walks[0].folds ? 1 : width;
  BARRIER;
  EACH_THREAD {
    double *own = shared + (walks[me].row * p.lanes.value + walks[me].lane) * kept, sum = 0;
    UNROLL for (int v = 0; v < width; ++v) {
      sum += totals[me].total(which, v);
      if (kept > 1 || v == width - 1) own[v % kept] = sum, sum = 0;
    }
  }
  BARRIER;
  EACH_THREAD {
    const auto& walk = walks[me];
    ONE_BY_ONE for (unsigned i = thread; i < p.lanes.value * kept; i += kThreads) {
      const unsigned column = walk.first_column * kept + i;
      double sum = 0;
      BY_FOURS for (unsigned row = 0; row < walk.rows; ++row) sum += shared[row * p.lanes.value * kept + i];
      if (column >= p.width * kept) break;
      const unsigned index = (walk.slice * p.width * kept + column) * p.parts.value + walk.part;
      static_cast<double*>(partial)[output * p.outputs + index] = sum;
    }
  }
}

FUNCTION void run(const Params& p, unsigned block);

}  // namespace fused

#ifdef __CUDACC_RTC__
extern "C" __global__ void __launch_bounds__(kThreads, kResident) KERNEL(const __grid_constant__ fused::Params p) { fused::run(p, blockIdx.x); }
#else
extern "C" void KERNEL(const fused::Params* p, unsigned blocks) {
  for (unsigned block = 0; block < blocks; ++block) fused::run(*p, block);
}
#endif
