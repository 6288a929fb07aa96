// `Muon.step` for fp32 weights. A small matrix is one thread's from its gradient to its move, and so stays in
// that core's cache.

struct Moved {
  float *weight, *grad, *momentum;
  Count rows, columns;
  double lr, decay;
};

// out = p * a + q * b
template <class O, class A, class B>
void mix(O* out, float p, const A* a, float q, const B* b, Count width, Count count) {
  FOR_NUMBERS(i, i.set(out, p * i.of(a) + q * i.of(b)));
}

// Leaves the direction in the gradient's place, and returns its length.
static float look_ahead(const Moved& m, float divisor, float beta, float* squares) {
  FOR_ROWS(row, m.rows, m.rows * m.columns) {
    float *grads = m.grad + row * m.columns, *momenta = m.momentum + row * m.columns;
    Vector sum{};
    FOR_SLICES(i, m.columns, {
      Vector grad = i.of(grads) / divisor, momentum = i.of(momenta);
      grad = grad - grad == 0 ? grad : Vector{};
      momentum += (grad - momentum) * (1 - beta), grad += (momentum - grad) * beta;
      i.set(momenta, momentum), i.set(grads, grad), sum += grad * grad;
    });
    squares[row] = sum_of(sum);
  }
  double total = 0;
  for (Count row = 0; row < m.rows; ++row) total += squares[row];
  return __builtin_sqrt(total);
}

// The room has the size of the matrix in fp32 and in T, and of two small squares in T.
template <class T> void move(const Moved& m, float divisor, float beta, const float* terms, Count turns, float* wide) {
  Count rows = m.rows, columns = m.columns, size = rows * columns, side = least(rows, columns);
  T *x = (T*)(wide + size), *gram = x + size, *polynomial = gram + side * side;
  float length = look_ahead(m, divisor, beta, wide);
  mix(x, 1 / (length > 1e-20f ? length : 1e-20f), m.grad, 0, m.grad, columns, size);
  Matrix of_x = laid(x, columns), of_gram = laid(gram, side), of_polynomial = laid(polynomial, side);
  for (const float* term = terms; term < terms + 3 * turns; term += 3) {
    if (rows > columns) multiply<T>(of_gram, turned(of_x), of_x, side, side, rows);
    else multiply<T>(of_gram, of_x, turned(of_x), side, side, columns);
    multiply<T>(laid(wide, side), of_gram, of_gram, side, side, side);
    mix(polynomial, term[1], gram, term[2], wide, side, side * side);
    if (rows > columns) multiply<T>(laid(wide, columns), of_x, of_polynomial, rows, columns, side);
    else multiply<T>(laid(wide, columns), of_polynomial, of_x, rows, columns, side);
    mix(x, term[0], x, 1, wide, columns, size);
  }
  float step = m.lr * __builtin_sqrt(rows > columns ? double(rows) / columns : 1);
  mix(m.weight, 1 - m.lr * m.decay, m.weight, -step, x, columns, size);
}

// With one team, the threads share each matrix.
template <class T>
void muon(Count teams, const Moved* matrices, Count count, float divisor, float beta, const float* terms, Count turns,
          float* room, Count team_room) {
  if (teams == 1)
    for (Count at = 0; at < count; ++at) move<T>(matrices[at], divisor, beta, terms, turns, room);
  else
    PRAGMA(omp parallel for schedule(static, 1) num_threads(teams)) for (Count at = 0; at < count; ++at)
      move<T>(matrices[at], divisor, beta, terms, turns, room + omp_get_thread_num() * team_room);
}

EXPORT(muon)
