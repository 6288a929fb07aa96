// `Polyak.step` for one process. Each matrix is one thread's.

struct Aimed {
  float *weight, *grad, *mean, *square;
  Count rows, columns, is_second;
  double rate;
};

// `seen` is the share of each moment's weights that the steps so far have filled.
struct Moments {
  float betas[2], seen[2], divisor, eps;
};

INLINE Vector root(Vector x) {
  asm("vsqrtps %0, %0" : "+v"(x));
  return x;
}

// As `orthogonalise_columns`. The room has five squares of the columns.
static void orthogonalise(float* out, const float* x, Count rows, Count side, const float* terms, Count turns, float* room) {
  Count size = side * side;
  float *gram = room, *polynomial = room + size, *between = room + 2 * size, *factors = room + 3 * size, squares = 0;
  auto product = [=](float* to, const float* a, const float* b) {
    multiply<fp32>(laid(to, side), laid(a, side), laid(b, side), side, side, side);
  };
  multiply<fp32>(laid(gram, side), turned(laid(x, side)), laid(x, side), side, side, rows);
  for (Count i = 0; i < side; ++i) squares += gram[i * (side + 1)];
  squares = squares > 1e-30f ? squares : 1e-30f;
  for (Count i = 0; i < size; ++i) gram[i] /= squares, factors[i] = i % (side + 1) ? 0 : 1 / __builtin_sqrtf(squares);
  for (Count turn = 0; turn < turns; ++turn, terms += 3) {
    product(polynomial, gram, gram), mix(polynomial, terms[1], gram, terms[2], polynomial, side, size);
    for (Count i = 0; i < side; ++i) polynomial[i * (side + 1)] += terms[0];
    product(factors + (turn + 1) % 2 * size, polynomial, factors + turn % 2 * size);
    product(between, polynomial, gram), product(gram, between, polynomial);
  }
  multiply<fp32>(laid(out, side), laid(x, side), laid(factors + turns % 2 * size, side), rows, side, side);
}

// As `Polyak._aim`, but that the move lacks its rate.
static double aim(const Aimed& m, const Moments k, const float* terms, Count turns, float* room) {
  Count size = m.rows * m.columns;
  float *moves = m.is_second ? room : m.grad, *grads = m.grad, *means = m.mean, *squares = m.square;
  FOR_SLICES(i, size, {
    Vector grad = i.of(grads) / k.divisor, mean = i.of(means), square = i.of(squares);
    grad = grad - grad == 0 ? grad : Vector{};
    Vector own = grad * grad < 3e38f ? grad * grad : Vector{} + 3e38f;
    mean += (grad - mean) * (1 - k.betas[0]), square += (own - square) * (1 - k.betas[1]);
    i.set(means, mean), i.set(squares, square), i.set(moves, mean / k.seen[0] / (root(square / k.seen[1]) + k.eps));
  });
  if (m.is_second) orthogonalise(grads, moves, m.rows, m.columns, terms, turns, room + size);
  Vector fall{};
  FOR_SLICES(i, size, fall += i.of(means) * i.of(grads));
  return sum_of(fall) / k.seen[0] * m.rate;
}

// At the peak rates, the step takes no more than `most_fall` off the loss.
template <class T>
void polyak(Count teams, const Aimed* matrices, Count count, const Moments* moments, const float* terms, Count turns,
            float most_fall, float rate, double* falls, float* room, Count team_room) {
  PRAGMA(omp parallel for schedule(static) num_threads(teams)) for (Count at = 0; at < count; ++at)
    falls[at] = aim(matrices[at], *moments, terms, turns, room + omp_get_thread_num() * team_room);
  double fall = 0;
  for (Count at = 0; at < count; ++at) fall += falls[at];
  double length = most_fall / fall > 1 ? 1 : most_fall / fall;
  if (!(length > 0)) return;
  PRAGMA(omp parallel for schedule(static) num_threads(teams)) for (Count at = 0; at < count; ++at) {
    const Aimed m = matrices[at];
    float step = length * rate * m.rate;
    FOR_SLICES(i, m.rows * m.columns, i.set(m.weight, i.of(m.weight) - step * i.of(m.grad)));
  }
}

EXPORT(polyak)
