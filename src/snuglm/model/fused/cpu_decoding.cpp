// Attention from one new token of each of some rows of a cache. It reads the keys where they lie, without padding.

// One head's softmax over `count` keys, into whole vectors of `weights`. Returns their sum.
template <class T> INLINE float weighed(float* weights, const T* q, const T* keys, Count count, Count size) {
  Vector top = Vector{} - 3e38f, total{};
  for (Count first = 0; first < count; first += LANES) {
    Vector sums[LANES] = {}, scores{};
    FOR_SLICES(i, size, UNROLLED(key, LANES) sums[key] += i.of(q) * i.of(keys + least(first + key, count - 1) * size));
    transpose_square(sums);
    UNROLLED(lane, LANES) scores += sums[lane];
    scores = each_lane() < int(count - first) ? scores / __builtin_sqrtf(size) : Vector{} - __builtin_inff();
    top = larger(vector_at(weights + first) = scores, top);
  }
  float largest = largest_of(top);
  for (Count at = 0; at < count; at += LANES)
    total += vector_at(weights + at) = exponential<fp32>(vector_at(weights + at) - largest);
  return sum_of(total);
}

template <class T> INLINE void mixed(T* out, const float* weights, const T* values, Count count, Count size, float sum) {
  constexpr int ABREAST = 4;  // Sums that do not wait for each other.
  FOR_SLICES(i, size, {
    Vector sums[ABREAST] = {};
    for (Count first = 0; first < count; first += ABREAST)
      UNROLLED(j, ABREAST) sums[j] += weights[first + j] * i.of(values + least(first + j, count - 1) * size);
    i.set(out, (sums[0] + sums[1] + sums[2] + sums[3]) / sum);
  });
}

// The cache is (rows, kv_heads, length, size), and gets `k` and `v` first. `room` has whole vectors for each team.
template <class T>
void decoded(Count size, Count teams, T* out, const T* q, const T* k, const T* v, T* keys, T* values, const Count* rows,
             const Count* positions, Count count, Count heads, Count kv_heads, Count length, Count window, float* room) {
  FOR_TASKS() {
    Count group = heads / kv_heads, last = positions[at / kv_heads];
    Count seen = window ? least(window, last + 1) : last + 1;
    Count newest = ((rows[at / kv_heads] * kv_heads + at % kv_heads) * length + last) * size;
    __builtin_memcpy(keys + newest, k + at * size, size * sizeof(T));
    __builtin_memcpy(values + newest, v + at * size, size * sizeof(T));
    float* weights = room + omp_get_thread_num() * rounded_up(length, LANES);
    for (Count own = at * group * size, oldest = newest - (seen - 1) * size; own < (at + 1) * group * size; own += size)
      mixed(out + own, weights, values + oldest, seen, size, weighed(weights, q + own, keys + oldest, seen, size));
  }
}

EXPORT(decoded)
