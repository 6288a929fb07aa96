// What a CPU's kernels share: this processor's vectors of numbers in either type.
// They need no header, which would take the compiler longer than all of them.

typedef long long Count;
typedef float fp32;

#define INLINE inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define FOR_EACH(i, count, clauses) PRAGMA(omp simd clauses) for (Count i = 0; i < (count); ++i)
#define UNROLLED(i, count) PRAGMA(GCC unroll 16) for (int i = 0; i < (count); ++i)
// On PyTorch's own threads, which take the same rows in its operators.
#define FOR_ROWS(row, rows, numbers) \
  PRAGMA(omp parallel for schedule(static) if ((numbers) >= 32768)) for (Count row = 0; row < (rows); ++row)
#define EXPORT(name)                                  \
  extern "C" {                                        \
  void* name##_fp32 = (void*)name<fp32>;              \
  void* name##_bf16 = (void*)name<bf16>;              \
  }

struct bf16 {
  unsigned short bits;
};

template <class To, class From> INLINE To as(From bits) {
  union { From from; To to; } both{bits};
  return both.to;
}

INLINE float wide(float x) { return x; }
INLINE float wide(bf16 x) { return as<float>(unsigned(x.bits) << 16); }
INLINE void put(float* to, float x) { *to = x; }
INLINE void put(bf16* to, float x) {
  unsigned all = as<unsigned>(x);
  to->bits = (x != x ? ~0u : all + 0x7fff + (all >> 16 & 1)) >> 16;
}

// A block of TALL rows of sums takes most of the vector registers.
#ifdef __AVX512F__
constexpr int LANES = 16, TALL = 8;
#else
constexpr int LANES = 8, TALL = 4;
#endif

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int Places __attribute__((vector_size(4 * LANES)));
// A word is what one lane multiplies at once: a number in fp32, or two in bf16 that are neighbours in depth.
typedef unsigned Word __attribute__((aligned(2), may_alias));
typedef unsigned Words __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef unsigned short Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
extern "C" int omp_get_thread_num(), omp_get_num_threads();

INLINE Vector& vector_at(const float* at) { return *(Vector*)at; }
INLINE Count rounded_up(Count count, Count step) { return (count + step - 1) / step * step; }
INLINE Count least(Count a, Count b) { return a < b ? a : b; }

// In assembly, since the built-in functions differ between versions of g++.
INLINE Words extended(const Halves& x) {
  Words found;
  asm("vpmovzxwd %1, %0" : "=v"(found) : "vm"(x));
  return found;
}

INLINE Halves narrowed(Vector x) {
  Halves found;
#ifdef __AVX512BF16__
  asm("vcvtneps2bf16 %1, %0" : "=v"(found) : "v"(x));
#else
  bf16 each[LANES];
  FOR_EACH(i, LANES, ) put(each + i, x[i]);
  __builtin_memcpy(&found, each, sizeof found);
#endif
  return found;
}

// Both in bf16, with a word for each lane.
INLINE Words paired(Vector first, Vector second) {
#ifdef __AVX512BF16__
  Words both, order;
  UNROLLED(i, LANES) order[i] = i | (i + LANES) << 16;
  asm("vcvtne2ps2bf16 %1, %2, %0\n\tvpermw %0, %3, %0" : "=&v"(both) : "v"(first), "v"(second), "v"(order));
  return both;
#else
  return extended(narrowed(first)) | extended(narrowed(second)) << 16;
#endif
}

template <class T> INLINE Vector multiplied(Vector sum, Words a, Words b) {
  if (sizeof(T) == 4) return sum + (Vector)a * (Vector)b;
#ifdef __AVX512BF16__
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return sum + (Vector)(a & 0xffff0000) * (Vector)(b & 0xffff0000) + (Vector)(a << 16) * (Vector)(b << 16);
#endif
}

// Of numbers that take `size` bytes.
INLINE Vector read(const char* at, Count size) {
  return size == 4 ? (Vector)*(Words*)at : (Vector)(extended(*(Halves*)at) << 16);
}

INLINE void write(char* at, Count size, Vector x) {
  if (size == 4) *(Words*)at = (Words)x;
  else *(Halves*)at = narrowed(x);
}

// At an edge: the first `count` numbers there, and then zeros.
INLINE Vector read(const char* at, Count size, Count count) {
  if (count >= LANES) return read(at, size);
  Words few{};
#ifdef __AVX512VL__
  unsigned short mask = count > 0 ? (1 << count) - 1 : 0;
  if (size == 4) asm("vmovups %1, %0%{%2%}%{z%}" : "=v"(few) : "m"(*(Words*)at), "Yk"(mask));
  else asm("vpmovzxwd %1, %0%{%2%}%{z%}" : "=v"(few) : "m"(*(Halves*)at), "Yk"(mask));
  return (Vector)(size == 4 ? few : few << 16);
#else
  if (count > 0) __builtin_memcpy(&few, at, count * size);
  return read((const char*)&few, size);
#endif
}

INLINE void write(char* at, Count size, Vector x, Count count) {
  if (count >= LANES) return write(at, size, x);
#ifdef __AVX512VL__
  unsigned short mask = (1 << count) - 1;
  if (size == 4) asm("vmovups %1, %0%{%2%}" : "+m"(*(Words*)at) : "v"(x), "Yk"(mask));
  else asm("vmovdqu16 %1, %0%{%2%}" : "+m"(*(Halves*)at) : "v"(narrowed(x)), "Yk"(mask));
#else
  Words few;
  write((char*)&few, size, x), __builtin_memcpy(at, &few, count * size);
#endif
}

// Up to a vector's worth of places in a row.
struct Slice {
  Count at, count;
  template <class T> INLINE Vector of(const T* row) { return read((const char*)(row + at), sizeof(T), count); }
  template <class T> INLINE void set(T* row, Vector x) { write((char*)(row + at), sizeof(T), x, count); }
};

template <class Work> INLINE void in_slices(Count count, Work work) {
  Count at = 0;
  for (; at + LANES <= count; at += LANES) work(Slice{at, LANES});
  if (at < count) work(Slice{at, count - at});
}
#define FOR_SLICES(i, count, ...) in_slices(count, [&](Slice i) __attribute__((always_inline)) { __VA_ARGS__; })

// A team takes rows that follow each other, and has a row of `sums` if there are any.
template <class Work>
INLINE void in_teams(Count width, Count teams, Count rows, float* sums, Work work, Count heads = 1) {
  FOR_ROWS(team, teams, rows * heads * width) {
    float* own = sums ? sums + team * width : nullptr;
    if (own) FOR_EACH(i, width, ) own[i] = 0;
    for (Count row = rows * team / teams, end = rows * (team + 1) / teams; row < end; ++row)
      work(row, own);
  }
}

INLINE Places each_lane() {
  Places lanes{};
  UNROLLED(i, LANES) lanes[i] = i;
  return lanes;
}

INLINE Vector larger(Vector a, Vector b) { return a > b ? a : b; }

INLINE float sum_of(Vector x) {
  UNROLLED(round, __builtin_ctz(LANES)) x += __builtin_shuffle(x, each_lane() ^ 1 << round);
  return x[0];
}

INLINE float largest_of(Vector x) {
  UNROLLED(round, __builtin_ctz(LANES)) x = larger(x, __builtin_shuffle(x, each_lane() ^ 1 << round));
  return x[0];
}

// Within two roundings in fp32, and a thousandth of one in bf16.
// It ends at 0 and at exp(80), since subnormal numbers would slow later products.
template <class T> INLINE Vector exponential(Vector x) {
  Vector capped = x > 80 ? Vector{} + 80 : x, shifted = capped * 1.44269504f + 12583039.0f;
  Vector power = shifted - 12583039.0f, r, series;
  if (sizeof(T) == 4) {
    r = capped - power * 0.693359375f + power * 2.12194440e-4f;
    series = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * series)));
  } else {
    r = capped - power * 0.693147181f;
    series = 1 + r * (0.99996684f + r * (0.50003013f + r * (0.16787473f + r * 0.04151385f)));
  }
  return x < -80 ? Vector{} : series * (Vector)((Words)shifted << 23);
}

INLINE void transpose_square(Vector* now) {
  Places lower{}, upper;
  UNROLLED(i, LANES) lower[i] = i / 2 + i % 2 * LANES;
  upper = lower + LANES / 2;
  UNROLLED(round, __builtin_ctz(LANES)) {
    Vector next[LANES];
    UNROLLED(i, LANES) next[i] = __builtin_shuffle(now[i / 2], now[i / 2 + LANES / 2], i % 2 ? upper : lower);
    UNROLLED(i, LANES) now[i] = next[i];
  }
}
