// A sum of matrix products, whose factors are read as they lie: in fp32 or bf16, by rows or by columns.
// Each result is summed in the order of the terms and of their depth, so no bit of it depends on the
// threads, on the other rows, or on whether a later call goes on from it.

// A panel's sums for TALL rows fill the registers. A block of panels stays in the second-level cache.
constexpr int PANEL = 3 * LANES, BLOCK = 4 * PANEL, DEEPEST = 384, TALLEST = 22 * PANEL, MOST_TERMS = 8;
constexpr int PANEL_WORDS = (DEEPEST + LANES) * PANEL;
constexpr int SMALLEST_SHARED = 1 << 19;  // In multiplications. Less is over before another thread has started.

INLINE Count in_panels(Count column) { return column / PANEL * PANEL_WORDS + column % PANEL; }

INLINE Count evenly(Count count, Count most, Count step) {
  Count parts = (count + most - 1) / most;
  return parts ? rounded_up((count + parts - 1) / parts, step) : step;
}

// One of the strides is 1. A factor's columns are its depth, so the second one is given transposed.
struct Matrix {
  char* at;
  Count size, row, column;  // Of a number in bytes, and the strides in numbers.
  INLINE char* place(Count i, Count j) const { return at + (i * row + j * column) * size; }
};

struct Term {
  Matrix a, b;
  Count depth;
  double scale;  // Of `b`, before that is rounded.
};

struct Product {
  Matrix out, addend;  // Both lie by rows. There may be no addend.
  Count rows, columns, count;
  Term terms[MOST_TERMS];
};

template <class T> void pack_columns(unsigned* to, const Matrix from, Count rows, Count depth, float scale) {
  constexpr Count PAIR = 4 / sizeof(T);
  Count size = from.size, stride = from.column * size, whole = rows / LANES;
  bool ready = scale == 1 && size == 2;
  for (Count k = 0; k < depth; k += PAIR, to += PANEL) {
    const char* at = from.place(0, k);
    unsigned *line = to, count = k + PAIR > depth ? 0 : whole, j = 0;
    auto each = [&](unsigned stop, auto words) __attribute__((always_inline)) {
      for (; j < stop; at += LANES * size, line += ++j % 3 ? LANES : PANEL_WORDS - 2 * LANES) *(Words*)line = words();
    };
    if (PAIR == 1) each(count, [&] { return (Words)(read(at, size) * scale); });
    else if (ready) each(count, [&] { return (Words)read(at, 2) >> 16 | (Words)read(at + stride, 2); });
    else each(count, [&] { return paired(read(at, size) * scale, read(at + stride, size) * scale); });
    each((rows + LANES - 1) / LANES, [&] {
      Vector first = read(at, size, rows - j * LANES) * scale;
      if (PAIR == 1) return (Words)first;
      return paired(first, read(at + stride, size, k + 1 < depth ? rows - j * LANES : 0) * scale);
    });
  }
}

template <class T> void pack_rows(unsigned* to, const Matrix from, Count rows, Count depth, float scale) {
  constexpr Count PAIR = 4 / sizeof(T);
  for (Count row = 0; row < rows; row += LANES)
    for (Count k = 0; k < depth; k += PAIR * LANES) {
      Vector lines[LANES], converted[LANES];
      const char* at = from.place(row, k);
      Count size = from.size, stride = from.row * size;
      bool whole = row + LANES <= rows && k + PAIR * LANES <= depth;
      // Widened only after the turn, which then takes two numbers at once.
      bool in_pairs = PAIR == 1 && size == 2 && scale == 1 && whole && k + 2 * LANES <= depth;
      if (!in_pairs && (!whole || scale != 1 || size != sizeof(T))) {
        for (Count i = 0; i < LANES; ++i) UNROLLED(half, PAIR) {
          const char* own = at + i * stride + half * LANES * size;
          Vector found = whole ? read(own, size) : read(own, size, row + i < rows ? depth - k - half * LANES : 0);
          write((char*)(converted + i) + half * 2 * LANES, sizeof(T), found * scale);
        }
        at = (const char*)converted, stride = sizeof(Vector);
      }
      UNROLLED(i, LANES) lines[i] = read(at + i * stride, 4);
      transpose_square(lines);
      unsigned* line = to + in_panels(row) + k / PAIR * PANEL;
      if (in_pairs) UNROLLED(i, LANES) {
        *(Words*)(line + 2 * i * PANEL) = (Words)lines[i] << 16;
        *(Words*)(line + (2 * i + 1) * PANEL) = (Words)lines[i] & 0xffff0000;
      }
      else UNROLLED(i, LANES) *(Words*)(line + i * PANEL) = (Words)lines[i];
      k += in_pairs * LANES;
    }
}

// Lays `rows` rows of a factor across the vectors of panels, with a line for each word of `depth`.
template <class T> INLINE void pack(unsigned* to, const Matrix& from, Count rows, Count depth, float scale) {
  (from.column == 1 ? pack_rows<T> : pack_columns<T>)(to, from, rows, depth, scale);
}

// What will be packed next. It is fetched meanwhile, a cache line at a time.
struct Ahead {
  const char *at = nullptr, *end = nullptr;
  Count run = 0, stride = 0, runs = 0;

  Ahead() = default;
  INLINE Ahead(const Matrix& m, Count rows, Count depth) : at(m.at) {
    bool by_rows = m.column == 1;
    run = (by_rows ? depth : rows) * m.size + Count(at) % 64, at -= Count(at) % 64, end = at + run;
    stride = (by_rows ? m.row : m.column) * m.size, runs = by_rows ? rows : depth;
  }
};

// What a block has of one term. The first factor's strides are in bytes.
struct Stretch {
  const char* a;
  Count row, step, words;
};

// TALL rows from `first` on, against vectors of `b` that lie a `gap` apart. Of those rows, `rows` exist.
template <class T, int VECTORS>
void tile(const Stretch* stretch, const Stretch* end, Count first, Count rows, const unsigned* b, Count gap,
          const Matrix& from, const Matrix& to, Count row, Count column, Count columns, Ahead& ahead) {
  const char *next = ahead.at, *run_end = ahead.end;
  Vector sums[TALL][VECTORS], held[TALL][VECTORS];
  bool whole = rows >= TALL && columns >= VECTORS * LANES;
  const char* begun = from.at ? from.place(row, column) : (const char*)held;
  Count stride = from.row * from.size;
  if (from.at && !(whole && from.size == 4)) {
    for (Count i = 0; i < TALL; ++i)
      for (Count j = 0; j < VECTORS; ++j)
        held[i][j] = read(begun + i * stride + j * LANES * from.size, from.size, i < rows ? columns - j * LANES : 0);
    begun = (const char*)held, stride = sizeof held[0];
  }
  UNROLLED(i, TALL) UNROLLED(j, VECTORS) sums[i][j] = Vector{};
  if (from.at) UNROLLED(i, TALL) UNROLLED(j, VECTORS) sums[i][j] = read(begun + i * stride + j * LANES * 4, 4);
  for (; stretch < end; ++stretch) {
    const char* a[TALL];
    UNROLLED(i, TALL) a[i] = stretch->a + (first + least(i, rows - 1)) * stretch->row;
    for (Count at = 0, step = stretch->step, stop = stretch->words * step; at < stop; at += step, b += PANEL) {
      if (next < run_end) __builtin_prefetch(next, 0, 2), next += 64;
      else if (ahead.runs > 1) --ahead.runs, run_end += ahead.stride, next = run_end - ahead.run;
      Words line[VECTORS];
      UNROLLED(j, VECTORS) line[j] = *(const Words*)(b + j * (VECTORS == 2 ? gap : LANES));
      UNROLLED(i, TALL) {
        Words own = Words{} + *(const Word*)(a[i] + at);
        UNROLLED(j, VECTORS) sums[i][j] = multiplied<T>(sums[i][j], own, line[j]);
      }
    }
  }
  ahead.at = next, ahead.end = run_end;
  char* at = whole ? to.place(row, column) : (char*)held;
  stride = whole ? to.row * to.size : sizeof held[0];
  if (whole && to.size == 2) UNROLLED(i, TALL) UNROLLED(j, VECTORS) write(at + i * stride + j * LANES * 2, 2, sums[i][j]);
  else UNROLLED(i, TALL) UNROLLED(j, VECTORS) write(at + i * stride + j * LANES * 4, 4, sums[i][j]);
  for (Count i = 0; !whole && i < least(rows, TALL); ++i)
    for (Count j = 0; j < VECTORS; ++j)
      write(to.place(row + i, column + j * LANES), to.size, held[i][j], columns - j * LANES);
}

struct alignas(64) Room {
  unsigned a[PANEL_WORDS], b[BLOCK / PANEL * PANEL_WORDS];
  float sums[TALLEST * BLOCK];
};
static thread_local Room room_of_thread;

INLINE Matrix moved(Matrix m, Count i, Count j) { return m.at = m.at ? m.place(i, j) : m.at, m; }

// Of the second factor of the first term that reaches beyond `start` words.
template <class T> INLINE Ahead coming(const Product& p, Count column, Count columns, Count start, Count words) {
  constexpr Count PAIR = 4 / sizeof(T);
  for (const Term* term = p.terms; term < p.terms + p.count && columns > 0; start -= (term++->depth + PAIR - 1) / PAIR)
    if (start * PAIR < term->depth)
      return {moved(term->b, column, start * PAIR), columns, least(words * PAIR, term->depth - start * PAIR)};
  return {};
}

// Up to TALLEST rows and BLOCK columns of the result. So many `more` columns will follow.
template <class T>
void part(const Product& p, Count row, Count rows, Count column, Count columns, Count more, Room& room) {
  constexpr Count PAIR = 4 / sizeof(T);
  Count total = 0;
  for (Count t = 0; t < p.count; ++t) total += (p.terms[t].depth + PAIR - 1) / PAIR;
  Matrix from = moved(p.addend, row, column), out = moved(p.out, row, column);
  Matrix between = out.size == 4 ? out : Matrix{(char*)room.sums, 4, BLOCK, 1};
  for (Count start = 0, step = evenly(total, DEEPEST, LANES); !start || start < total; start += step, from = between) {
    Matrix firsts[MOST_TERMS];
    Count depths[MOST_TERMS], count = 0, line = 0;
    for (Count t = 0, begun = 0; t < p.count; begun += (p.terms[t++].depth + PAIR - 1) / PAIR) {
      const Term& term = p.terms[t];
      Count k = start > begun ? (start - begun) * PAIR : 0, depth = least(term.depth, (start + step - begun) * PAIR) - k;
      if (depth <= 0) continue;
      pack<T>(room.b + line * PANEL, moved(term.b, column, k), columns, depth, term.scale);
      firsts[count] = moved(term.a, row, k), depths[count++] = depth, line += (depth + PAIR - 1) / PAIR;
    }
    const Matrix& to = start + step < total ? between : out;
    Ahead of_b = start + step < total ? coming<T>(p, column, columns, start + step, step)
                                      : coming<T>(p, column + columns, more, 0, step);
    for (Count band = 0; band < rows; band += PANEL) {
      Stretch stretches[MOST_TERMS];
      Count height = least(PANEL, rows - band), below = least(PANEL, rows - band - height);
      Ahead of_a = count && below ? Ahead(moved(firsts[0], band + height, 0), below, depths[0]) : Ahead();
      for (Count t = line = 0; t < count; line += stretches[t++].words) {
        Matrix a = moved(firsts[t], band, 0);
        Count words = (depths[t] + PAIR - 1) / PAIR;
        bool ready = a.column == 1 && a.size == sizeof(T) && depths[t] % PAIR == 0;
        if (!ready) pack<T>(room.a + line * PANEL, a, height, depths[t], 1);
        stretches[t] = ready ? Stretch{a.at, a.row * a.size, 4, words}
                             : Stretch{(char*)(room.a + line * PANEL), 4, 4 * PANEL, words};
      }
      for (Count first = 0; first < height; first += TALL)
        for (Count at = 0, vectors; at < columns; at += vectors * LANES) {
          vectors = (columns - at + LANES - 1) / LANES;
          vectors = vectors == 4 ? 2 : least(vectors, 3);  // One vector alone would wait for its sums.
          (vectors == 3 ? tile<T, 3> : vectors == 2 ? tile<T, 2> : tile<T, 1>)(
              stretches, stretches + count, first, height - first, room.b + in_panels(at),
              in_panels(at + LANES) - in_panels(at), from, to, band + first, at, columns - at,
              of_a.runs > 1 || rows - band > 3 * PANEL ? of_a : of_b);
        }
    }
  }
}

// How many teams share the rows; the others share the columns. Reading a factor costs as so many more do.
static Count teams_for_rows(Count rows, Count columns, Count teams) {
  Count best = 1, lowest = 0;
  for (Count down = 1; down <= teams; ++down) {
    Count across = teams / down, own_rows = rounded_up((rows + down - 1) / down, TALL);
    Count cost = (own_rows + 32) * (rounded_up((columns + across - 1) / across, LANES) + 16);
    if (down == 1 || cost < lowest) best = down, lowest = cost;
  }
  return best;
}

template <class T> void products(const Product* given) {
  const Product& p = *given;
  Count work = 0;
  for (Count t = 0; t < p.count; ++t) work += p.rows * p.columns * p.terms[t].depth;
  PRAGMA(omp parallel if (work >= SMALLEST_SHARED)) {
    Count team = omp_get_thread_num(), teams = omp_get_num_threads();
    Count down = teams_for_rows(p.rows, p.columns, teams), across = teams / down;
    auto edge = [](Count count, Count step, Count at, Count parts) {
      return least(count, (count + step - 1) / step * at / parts * step);
    };
    Count top = edge(p.rows, TALL, team / across, down), bottom = edge(p.rows, TALL, team / across + 1, down);
    Count left = edge(p.columns, LANES, team % across, across), right = edge(p.columns, LANES, team % across + 1, across);
    Count rows = evenly(bottom - top, TALLEST, PANEL), columns = evenly(right - left, BLOCK, PANEL);
    for (Count row = top; row < bottom; row += rows)
      for (Count column = left; column < right; column += columns)
        part<T>(p, row, least(rows, bottom - row), column, least(columns, right - column),
                least(columns, right - column - columns), room_of_thread);
  }
}

// For the other kernels. This one lies by rows.
template <class T> INLINE Matrix laid(const T* at, Count columns) { return {(char*)at, sizeof(T), columns, 1}; }
INLINE Matrix turned(Matrix m) { return {m.at, m.size, m.column, m.row}; }

// out = a @ (scale * b)
template <class T> void multiply(Matrix out, Matrix a, Matrix b, Count rows, Count columns, Count depth, double scale = 1) {
  Product product{out, {}, rows, columns, 1, {{a, turned(b), depth, scale}}};
  products<T>(&product);
}

EXPORT(products)
