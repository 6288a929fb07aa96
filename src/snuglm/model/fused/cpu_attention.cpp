// Causal attention, where each example names its keys by their places, so that many can share some.
// A tile of queries lies across the vectors, and meets all its keys at once. A softmax then has no sum
// within a vector, and a query's result does not depend on which others share its tile.

constexpr int WIDE = LANES == 16 ? 2 : 3, TILE = LANES * WIDE;

// The type that attention's factors are rounded to, where its inputs have type T.
template <class T> struct Factors { typedef fp32 Type; };
#if defined(__AVX512BF16__) && defined(__SSE4A__)  // AMD's. On Intel's the instruction is not measured.
template <> struct Factors<bf16> { typedef bf16 Type; };
#endif

// In words.
struct Strided {
  const float* at;
  Count row, column;
};

template <class F, int VECTORS>
INLINE void block(float* out, Strided a, const float* b, Count width, Count depth, bool adds) {
  Vector sums[TALL][VECTORS];
  UNROLLED(i, TALL) UNROLLED(j, VECTORS) sums[i][j] = adds ? vector_at(out + i * width + j * LANES) : Vector{};
  for (Count k = 0; k < depth; ++k, a.at += a.column, b += width)
    UNROLLED(i, TALL) UNROLLED(j, VECTORS)
      sums[i][j] = multiplied<F>(sums[i][j], Words{} + *(Word*)(a.at + i * a.row), *(Words*)(b + j * LANES));
  UNROLLED(i, TALL) UNROLLED(j, VECTORS) vector_at(out + i * width + j * LANES) = sums[i][j];
}

// a @ b. The rows are a multiple of TALL. `out` and `b` have a `width` of whole vectors.
template <class F>
void product(float* out, Count rows, Count width, Strided a, const float* b, Count depth, bool adds = false) {
  depth = depth * sizeof(F) / 4;
  for (Count row = 0; row < rows; row += TALL, a.at += TALL * a.row, out += TALL * width) {
    Count at = 0;
    for (; at + TILE <= width; at += TILE) block<F, WIDE>(out + at, a, b + at, width, depth, adds);
    if (width - at == LANES) block<F, 1>(out + at, a, b + at, width, depth, adds);
    else if (WIDE > 2 && width > at) block<F, 2>(out + at, a, b + at, width, depth, adds);
  }
}

// Both sides are of whole vectors.
static void transpose(float* out, const float* in, Count rows, Count columns) {
  for (Count row = 0; row < rows; row += LANES)
    for (Count column = 0; column < columns; column += LANES) {
      Vector now[LANES];
      UNROLLED(i, LANES) now[i] = vector_at(in + (row + i) * columns + column);
      transpose_square(now);
      UNROLLED(i, LANES) vector_at(out + (column + i) * rows + row) = now[i];
    }
}

// The words of a factor whose depth runs along its rows. In bf16 they take the first half of its place.
template <class F> INLINE const float* along(float* numbers, Count count) {
  if (sizeof(F) == 2)
    for (Count at = 0; at < count; at += LANES) write((char*)numbers + 2 * at, 2, vector_at(numbers + at));
  return numbers;
}

// The same where it runs across them. In bf16 they are written into `room`, which may be its own place.
template <class F> INLINE const float* across(float* room, const float* numbers, Count rows, Count width) {
  if (sizeof(F) == 4) return numbers;
  for (Count row = 0; row < rows; row += 2, numbers += 2 * width)
    for (Count at = 0; at < width; at += LANES)
      *(Words*)(room + row / 2 * width + at) = paired(vector_at(numbers + at), vector_at(numbers + width + at));
  return room;
}

// Queries that follow each other in the row, and are the last of the keys at `places`.
struct Span {
  Count first, queries, places, keys;
};

// A span and one head of keys. Its columns are the queries, with each head of the group in turn.
template <class T> struct Task {
  typedef typename Factors<T>::Type F;
  static constexpr Count PAIR = 4 / sizeof(F);
  Span span;
  const Count* places;
  Count heads, group, head, size, window;
  float* room;
  Count width = rounded_up(size, LANES), keys = rounded_up(span.keys, TALL), columns = span.queries * group;
  float scale = 1 / __builtin_sqrtf(size);
  float *k = taken(keys * width), *v = taken(keys * width), *weights = taken(keys * TILE);
  float *q = taken(TILE * width), *turned = taken(TILE * width), *found = taken(TILE * width);
  Count column = 0, start = 0, stop = 0;  // Of the tile, and of the keys that it reaches.
  float *of_k, *of_v;
  Count offsets[TILE];
  int last[TILE];
  float shares[TILE];  // What each query's `weights` must be multiplied by to sum to 1.

  INLINE float* taken(Count count) { return (room += count) - count; }

  // Of the tile's columns: the last key that each sees, and where it lies among the queries.
  INLINE void locate() {
    Count query = column / group, member = column % group;
    for (Count i = 0; i < TILE; ++i) {
      last[i] = span.keys - span.queries + least(query, span.queries - 1);
      offsets[i] = ((span.first + query) * heads + head * group + member) * size;
      if (++member == group) member = 0, ++query;
    }
  }

  INLINE void read(float* to, const T* from) {
    if (from) FOR_SLICES(i, size, vector_at(to + i.at) = i.of(from));
    else for (Count at = 0; at < width; at += LANES) vector_at(to + at) = Vector{};
  }

  void read_keys(float* to, const T* from, Count by_place, Count by_head) {
    for (Count key = 0; key < keys; ++key)
      read(to + key * width, key < span.keys ? from + places[key] * by_place + head * by_head : nullptr);
  }

  // Into `to`, and as the words of its transpose into `turned`.
  void read_tile(float* to, const T* from) {
    for (Count i = 0; i < TILE; ++i) read(to + i * width, column + i < columns ? from + offsets[i] : nullptr);
    transpose(turned, to, TILE, width), across<F>(turned, turned, width, TILE);
  }

  // The rows of `factors`, summed by `by` for each column. Both are words across their rows.
  void write_tile(T* to, const float* factors, const float* by, const float* scales = nullptr) {
    product<F>(turned, width, TILE, {factors + start * width / PAIR, 1, width}, by, stop - start);
    transpose(found, turned, width, TILE);
    for (Count at = 0; at < least(TILE, columns - column); ++at) {
      T* own = to + offsets[at];
      const float *row = found + at * width, factor = scales ? scales[at] : scale;
      FOR_SLICES(i, size, i.set(own, vector_at(row + i.at) * factor));
    }
  }

  // The tile's softmax but for its `shares`, with a row for each key from `start` on.
  void weigh(const T* queries) {
    int reach = window ? window : 1 << 30;
    locate();
    start = last[0] < reach ? 0 : (last[0] - reach + 1) / TALL * TALL, stop = rounded_up(last[TILE - 1] + 1, TALL);
    read_tile(q, queries);
    product<F>(weights, stop - start, TILE, {k + start * width / PAIR, width / PAIR, 1}, turned, width);
    float *row = weights, *end = weights + (stop - start) * TILE, by = scale;
    Vector top[WIDE], sum[WIDE];
    UNROLLED(j, WIDE) top[j] = Vector{} - 3e38f, sum[j] = Vector{};
    for (int key = start; row < end; row += TILE, ++key) UNROLLED(j, WIDE) {
      Vector& score = vector_at(row + j * LANES);
      score = ((Words*)last)[j] - key < unsigned(reach) ? score * by : Vector{} - __builtin_inff();
      top[j] = larger(score, top[j]);
    }
    for (row = weights; row < end; row += TILE)
      UNROLLED(j, WIDE) sum[j] += vector_at(row + j * LANES) = exponential<T>(vector_at(row + j * LANES) - top[j]);
    UNROLLED(j, WIDE) vector_at(shares + j * LANES) = 1 / sum[j];
  }

  // Into `of_k` and `of_v`, which it takes from the room. The first lacks the scale.
  void backward(T* grad_q, const T* grad, const T* queries) {
    Count numbers = keys * width;
    of_k = taken(numbers), of_v = taken(numbers);
    float *slopes = taken(keys * TILE), *given = taken(TILE * width), *sums = of_k;
    FOR_EACH(i, 2 * numbers, ) sums[i] = 0;
    along<F>(v, numbers);
    const float* keys_across = across<F>(v + numbers / 2, k, keys, width);
    along<F>(k, numbers);
    for (; column < columns; column += TILE) {
      weigh(queries), read_tile(given, grad);
      Count rows = stop - start, first = start * width;
      product<F>(slopes, rows, TILE, {v + first / PAIR, width / PAIR, 1}, turned, width);
      through_softmax(slopes, weights, rows * TILE);
      auto add = [&](float* sums, float* by, float* tile) {
        Strided words{along<F>(by, rows * TILE), TILE / PAIR, 1};
        product<F>(sums + first, rows, width, words, across<F>(tile, tile, TILE, width), TILE, true);
      };
      add(of_v, weights, given);
      write_tile(grad_q, keys_across, across<F>(weights, slopes, rows, TILE));
      add(of_k, slopes, q);
    }
  }

  // The weights get their shares on the way.
  INLINE void through_softmax(float* slopes, float* weights, Count count) {
    Vector mean[WIDE] = {}, by[WIDE];
    UNROLLED(j, WIDE) by[j] = vector_at(shares + j * LANES);
    for (Count row = 0; row < count; row += TILE)
      UNROLLED(j, WIDE) mean[j] += vector_at(weights + row + j * LANES) * vector_at(slopes + row + j * LANES);
    for (Count row = 0; row < count; row += TILE) UNROLLED(j, WIDE) {
      Vector& slope = vector_at(slopes + row + j * LANES);
      slope = (vector_at(weights + row + j * LANES) *= by[j]) * (slope - mean[j] * by[j]);
    }
  }

  template <class G> INLINE void give(G* grad_k, G* grad_v, bool adds) {
    for (Count key = 0; key < span.keys; ++key) {
      Count to = (places[key] * (heads / group) + head) * size;
      const float *own_k = of_k + key * width, *own_v = of_v + key * width, by = scale;
      FOR_SLICES(i, size, {
        i.set(grad_k + to, vector_at(own_k + i.at) * by + (adds ? i.of(grad_k + to) : Vector{}));
        i.set(grad_v + to, vector_at(own_v + i.at) + (adds ? i.of(grad_v + to) : Vector{}));
      });
    }
  }
};

#define FOR_TASKS(clauses)                                                           \
  PRAGMA(omp parallel for schedule(dynamic) num_threads(teams) clauses)              \
  for (Count at = 0; at < count * kv_heads; ++at)
#define TASK                                                                                         \
  Task<T>{spans[at / kv_heads], places + spans[at / kv_heads].places, heads, heads / kv_heads,        \
          at % kv_heads, size, window, room + omp_get_thread_num() * team_room}

// Queries and results are (tokens, heads, size) without gaps. Keys and values have the strides given.
template <class T>
void attended(Count size, Count teams, T* out, const T* q, const T* k, const T* v, Count by_place, Count by_head,
              const Span* spans, Count count, const Count* places, Count heads, Count kv_heads, Count window,
              float* room, Count team_room) {
  typedef typename Task<T>::F F;
  FOR_TASKS() {
    auto task = TASK;
    task.read_keys(task.k, k, by_place, by_head), task.read_keys(task.v, v, by_place, by_head);
    along<F>(task.k, task.keys * task.width), across<F>(task.v, task.v, task.keys, task.width);
    for (; task.column < task.columns; task.column += TILE) {
      task.weigh(q);
      task.write_tile(out, task.v, across<F>(task.weights, task.weights, task.stop - task.start, TILE), task.shares);
    }
  }
}

// Where spans share keys, the gradients of those are fp32, and are added to in the spans' order.
template <class T>
void attended_backward(Count size, Count teams, T* grad_q, void* grad_k, void* grad_v, Count shares_keys,
                       const T* grad, const T* q, const T* k, const T* v, Count by_place, Count by_head,
                       const Span* spans, Count count, const Count* places, Count heads, Count kv_heads,
                       Count window, float* room, Count team_room) {
  auto done = [=](Count at) {
    auto task = TASK;
    task.read_keys(task.k, k, by_place, by_head), task.read_keys(task.v, v, by_place, by_head);
    return task.backward(grad_q, grad, q), task;
  };
  if (!shares_keys) {
    FOR_TASKS() done(at).give((T*)grad_k, (T*)grad_v, false);
    return;
  }
  FOR_TASKS(ordered) {
    auto task = done(at);
    PRAGMA(omp ordered) task.give((float*)grad_k, (float*)grad_v, true);
  }
}

EXPORT(attended) EXPORT(attended_backward)
