// What the attention and the products share: this processor's vectors, and multiplying them in either type.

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

INLINE Words paired(Vector first, Vector second) { return extended(narrowed(first)) | extended(narrowed(second)) << 16; }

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
