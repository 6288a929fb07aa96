// The loss's kernels of `cuda_kernels.cu` for a CPU, and those of `drawn_loss.py`.

// One token's logits. The target, which may lie outside them, is kept apart from the others.
template <class T> struct Scores {
  T* logits;
  float* terms;  // exp(score - largest), and 0 for the target.
  Count width, target;
  float largest, others = 0, picked = 0;

  INLINE Scores(T* logits, float* terms, const float* bias, Count width, Count target, float at_least)
      : logits(logits), terms(terms), width(width), target(target) {
    Vector top = Vector{} + (at_least > -3e38f ? at_least : -3e38f), sum{};
    auto within = [](Slice i, Vector x) __attribute__((always_inline)) {
      return i.count == LANES ? x : each_lane() < int(i.count) ? x : Vector{} - __builtin_inff();
    };
    FOR_SLICES(i, width, {
      Vector score = bias ? i.of(logits) + i.of(bias) : i.of(logits);
      i.set(terms, score), top = larger(within(i, score), top);
    });
    float most = largest = largest_of(top);
    if (here()) picked = terms[target], terms[target] = -__builtin_inff();
    FOR_SLICES(i, width, {
      Vector term = exponential<T>(within(i, i.of(terms)) - most);
      i.set(terms, term), sum += term;
    });
    others = sum_of(sum);
  }

  INLINE bool here() { return 0 <= target && target < width; }
  INLINE float total() { return others + (here() ? exponential<fp32>(Vector{} + picked - largest)[0] : 0); }

  INLINE void overwrite(float scale_of_others, float at_target) {
    T* to = logits;
    const float* from = terms;
    FOR_SLICES(i, width, i.set(to, i.of(from) * scale_of_others));
    if (here()) put(to + target, at_target);
  }
};

// `room` has a row for each team.
template <class T>
void to_errors(Count width, Count teams, float* log_probs, float* room, T* logits, const float* bias, const Count* targets,
               const float* shares, Count learn, Count rows) {
  in_teams(width, teams, rows, room, [=](Count row, float* terms) {
    Scores<T> scores(logits + row * width, terms, bias, width, targets[row], -3e38f);
    float total = scores.here() ? scores.total() : __builtin_nanf(""), scale = (shares ? shares[row] : 1) / total;
    log_probs[row] = scores.picked - scores.largest - __builtin_logf(total);
    if (learn) scores.overwrite(scale, -scores.others * scale);
  });
}

template <class T>
void to_shares(Count width, Count teams, float* found, float* room, T* logits, const float* bias, const Count* targets,
               const float* largest, Count start, Count learn, Count rows) {
  in_teams(width, teams, rows, room, [=](Count row, float* terms) {
    Scores<T> scores(logits + row * width, terms, bias, width, targets[row] - start, largest[row]);
    float* own = found + 5 * row;
    own[0] = scores.largest, own[1] = scores.picked, own[2] = scores.here();
    own[3] = scores.others, own[4] = scores.total();
    if (learn) scores.overwrite(1 / (scores.others < 1e-30f ? 1e-30f : scores.others), 0);
  });
}

constexpr int DRAWS = 16;

// Of a row's other tokens than its target, at even steps through their probabilities from a random start.
// `terms` is whole vectors of them, and is used up.
INLINE void draw(int* drawn, float* terms, Count width, float start) {
  Count vectors = rounded_up(width, LANES) / LANES, lanes = least(LANES, width);
  Vector sums{};
  FOR_SLICES(i, width, vector_at(terms + i.at) = sums += i.of(terms));
  float rests[DRAWS], step = sum_of(sums) / DRAWS, passed = 0;
  for (int at = 0, lane = 0; at < DRAWS; ++at) {
    while ((rests[at] = (at + start) * step - passed) >= sums[lane] && lane + 1 < lanes) passed += sums[lane++];
    drawn[at] = lane;
  }
  for (Count left = vectors, half; left > 1; left -= half) {
    half = left / 2;
    UNROLLED(at, DRAWS) drawn[at] += (terms[drawn[at] + (half - 1) * LANES] <= rests[at]) * half * LANES;
  }
  UNROLLED(at, DRAWS) drawn[at] = least(drawn[at], width - 1);
}

// A row of `drawn` ends with its target. `noise` is below 2^31, and `room` has whole vectors for each team.
template <class T>
void to_draws(Count width, Count teams, float* log_probs, float* misses, int* drawn, float* room, T* logits,
              const float* bias, const Count* targets, const Count* noise, Count rows) {
  in_teams(rounded_up(width, LANES), teams, rows, room, [=](Count row, float* terms) {
    Scores<T> scores(logits + row * width, terms, bias, width, targets[row], -3e38f);
    float total = scores.here() ? scores.total() : __builtin_nanf("");
    log_probs[row] = scores.picked - scores.largest - __builtin_logf(total), misses[row] = scores.others / total;
    draw(drawn + row * (DRAWS + 1), terms, width, ((noise[row] >> 15) + 0.5f) / 65536);
    drawn[row * (DRAWS + 1) + DRAWS] = scores.here() ? targets[row] : 0;
  });
}

// The error of a row is its `miss`, taken from the target and spread evenly over the tokens drawn.
// Each team has some columns of the head's gradient, which it adds to in the rows' order.
template <class T>
void draws_backward(Count width, Count teams, float* grad_hidden, float* grad_head, const float* hidden, const T* head,
                    const float* misses, const int* drawn, Count rows) {
  FOR_ROWS(row, rows, rows * width) {
    const int* own = drawn + row * (DRAWS + 1);
    FOR_SLICES(i, width, {
      Vector sum{};
      UNROLLED(at, DRAWS) sum += i.of(head + own[at] * width);
      i.set(grad_hidden + row * width, (sum * (1.f / DRAWS) - i.of(head + own[DRAWS] * width)) * misses[row]);
    });
  }
  FOR_ROWS(team, teams, rows * width) {
    auto edge = [=](Count at) { return least(width, rounded_up(width, LANES) / LANES * at / teams * LANES); };
    for (Count row = 0, first = edge(team), count = edge(team + 1) - first; row < rows; ++row)
      for (int at = 0; at <= DRAWS; ++at) {
        float *sums = grad_head + drawn[row * (DRAWS + 1) + at] * width + first;
        float error = misses[row] * (at < DRAWS ? 1.f / DRAWS : -1);
        FOR_SLICES(i, count, i.set(sums, i.of(sums) + i.of(hidden + row * width + first) * error));
      }
  }
}

EXPORT(to_errors) EXPORT(to_shares) EXPORT(to_draws) EXPORT(draws_backward)
