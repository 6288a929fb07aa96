// The kernels of `cuda_kernels.cu` for a CPU, with a row's width and the teams before their arguments.
// Gains are fp32.
// The compiler vectorises the loops. It needs no header, which would take it longer than all of this.

typedef long long Count;
typedef float fp32;

#define INLINE inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define FOR_EACH(i, count, clauses) PRAGMA(omp simd clauses) for (Count i = 0; i < (count); ++i)
#define UNROLLED(i, count) PRAGMA(GCC unroll 16) for (int i = 0; i < (count); ++i)
// On PyTorch's own threads, which take the same rows in its operators.
#define FOR_ROWS(row, rows, numbers) \
  PRAGMA(omp parallel for schedule(static) if ((numbers) >= 32768)) for (Count row = 0; row < (rows); ++row)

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

// Within two roundings. It ends at 0 and at exp(80), since subnormal numbers would slow later products.
INLINE float exponential(float x) {
  float capped = x > 80 ? 80 : x, shifted = capped * 1.44269504f + 12582912.0f, power = shifted - 12582912.0f;
  float r = capped - power * 0.693359375f + power * 2.12194440e-4f;
  float series = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
  series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * series)));
  float scale = as<float>((as<unsigned>(shifted) + 127) << 23);
  return x < -80 ? 0 : series * scale;
}

template <class X> INLINE float inverse_rms_of(const X* x, Count width, float eps) {
  float total = 0;
  FOR_EACH(i, width, reduction(+ : total)) total += wide(x[i]) * wide(x[i]);
  return 1 / __builtin_sqrtf(total / width + eps);
}

// Turns the gradient of a norm's output into that of its input, and adds to the gain's.
template <class X>
INLINE void through_norm(float* grad, const X* x, const float* gain, Count width, float eps, float* grad_gain) {
  float inverse_rms = inverse_rms_of(x, width, eps), along = 0;
  if (grad_gain) FOR_EACH(i, width, ) grad_gain[i] += grad[i] * wide(x[i]) * inverse_rms;
  FOR_EACH(i, width, reduction(+ : along)) along += grad[i] * gain[i] * wide(x[i]);
  along = along * inverse_rms * inverse_rms / width;
  FOR_EACH(i, width, ) grad[i] = (grad[i] * gain[i] - along * wide(x[i])) * inverse_rms;
}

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

template <class T> void normed(Count width, Count teams, T* out, const float* xs, const float* gain, float eps, Count rows) {
  FOR_ROWS(row, rows, rows * width) {
    const float* x = xs + row * width;
    float inverse_rms = inverse_rms_of(x, width, eps);
    FOR_EACH(i, width, ) put(out + row * width + i, x[i] * inverse_rms * gain[i]);
  }
}

template <class T>
void normed_backward(Count width, Count teams, float* out, float* grad_gains, const T* grads, const float* others,
                     const float* xs, const float* gain, float eps, Count rows) {
  in_teams(width, teams, rows, grad_gains, [=](Count row, float* grad_gain) {
    Count first = row * width;
    FOR_EACH(i, width, ) out[first + i] = wide(grads[first + i]);
    through_norm(out + first, xs + first, gain, width, eps, grad_gain);
    if (others) FOR_EACH(i, width, ) out[first + i] += others[first + i];
  });
}

// By the angles, or with a `direction` of -1 back.
template <class T, class X>
INLINE void rotate(T* out, const X* x, const float* cos, const float* sin, float direction, Count half) {
  FOR_EACH(i, half, ) {
    float first = wide(x[i]), second = wide(x[half + i]), turn = direction * sin[half + i];
    put(out + i, first * cos[i] - second * turn), put(out + half + i, second * cos[i] + first * turn);
  }
}

template <class T>
void rotated(Count width, Count teams, T* out, const T* xs, const float* gain, float eps, const float* cosines,
             const float* sines, Count heads, Count positions, Count rows) {
  FOR_ROWS(token, rows / heads, rows * width) {
    const float *cos = cosines + token % positions * width, *sin = sines + token % positions * width;
    float normed[width];
    for (Count first = token * heads * width; first < (token + 1) * heads * width; first += width) {
      float inverse_rms = gain ? inverse_rms_of(xs + first, width, eps) : 1;
      if (gain) FOR_EACH(i, width, ) normed[i] = wide(xs[first + i]) * inverse_rms * gain[i];
      else FOR_EACH(i, width, ) normed[i] = wide(xs[first + i]);
      rotate(out + first, normed, cos, sin, 1, width / 2);
    }
  }
}

template <class T>
void rotated_backward(Count width, Count teams, T* out, float* grad_gains, const T* grads, const T* xs, const float* gain,
                      float eps, const float* cosines, const float* sines, Count heads, Count positions,
                      Count rows) {
  in_teams(width, teams, rows / heads, grad_gains, [=](Count token, float* grad_gain) {
    Count angles = token % positions * width;
    float grad[width];
    for (Count first = token * heads * width; first < (token + 1) * heads * width; first += width) {
      rotate(grad, grads + first, cosines + angles, sines + angles, -1, width / 2);
      if (gain) through_norm(grad, xs + first, gain, width, eps, grad_gain);
      FOR_EACH(i, width, ) put(out + first + i, grad[i]);
    }
  }, heads);
}

template <class Work> INLINE void for_numbers(Count width, Count count, Work work) {
  FOR_ROWS(row, count / width, count) FOR_EACH(i, width, ) work(row * width + i);
}

template <class T> void added(Count width, Count teams, float* out, const float* xs, const T* branches, Count count) {
  for_numbers(width, count, [=](Count i) { out[i] = xs[i] + wide(branches[i]); });
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

template <class T> void gated(Count width, Count teams, T* out, const T* gates, const T* ups, Count count) {
  for_numbers(width, count,
              [=](Count i) { put(out + i, wide(gates[i]) * sigmoid(wide(gates[i])) * wide(ups[i])); });
}

template <class T>
void gated_backward(Count width, Count teams, T* grads, T* grad_ups, const T* gates, const T* ups, Count count) {
  for_numbers(width, count, [=](Count i) {
    float gate = wide(gates[i]), open = sigmoid(gate), grad = wide(grads[i]);
    put(grad_ups + i, grad * gate * open), put(grads + i, grad * wide(ups[i]) * open * (1 + gate * (1 - open)));
  });
}

typedef unsigned char Bytes __attribute__((vector_size(16), aligned(1), may_alias));

// A perfect shuffle of all the bytes. Four of them sort 16 numbers by byte, and one or two more undo that.
template <int COUNT> INLINE void interleave(Bytes* all) {
  constexpr Bytes LOWER{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, UPPER = LOWER + 8;
  Bytes next[COUNT];
  UNROLLED(i, COUNT) next[i] = __builtin_shuffle(all[i / 2], all[i / 2 + COUNT / 2], i % 2 ? UPPER : LOWER);
  UNROLLED(i, COUNT) all[i] = next[i];
}

// A block's 16 possible weights are rounded once. Each of their bytes is then picked from a vector of its own.
template <class T>
void dequantized(Count, Count, T* out, const unsigned char* blocks, const float* levels, Count count) {
  constexpr int SIZE = sizeof(T);
  FOR_ROWS(block, count / 64, count) {
    float scale;
    T weights[16];
    Bytes tables[SIZE], found[SIZE];
    __builtin_memcpy(&scale, blocks + block * 36 + 32, 4);
    FOR_EACH(i, 16, ) put(weights + i, levels[i] * scale);
    UNROLLED(i, SIZE) tables[i] = ((Bytes*)weights)[i];
    UNROLLED(round, 4) interleave<SIZE>(tables);
    UNROLLED(half, 2) {
      Bytes codes = ((const Bytes*)(blocks + block * 36))[half], picks[2] = {codes >> 4, codes & 15};
      interleave<2>(picks);
      UNROLLED(quarter, 2) {
        UNROLLED(i, SIZE) found[i] = __builtin_shuffle(tables[i], picks[quarter]);
        UNROLLED(round, SIZE / 2) interleave<SIZE>(found);
        UNROLLED(i, SIZE) ((Bytes*)(out + block * 64 + half * 32 + quarter * 16))[i] = found[i];
      }
    }
  }
}

// One token's logits. The target, which may lie outside them, is kept apart from the others.
template <class T> struct Scores {
  T* logits;
  float* terms;  // exp(score - largest), and 0 for the target.
  Count width, target;
  float largest, others = 0, picked = 0;

  INLINE Scores(T* logits, float* terms, const float* bias, Count width, Count target, float at_least)
      : logits(logits), terms(terms), width(width), target(target) {
    float top = at_least > -3e38f ? at_least : -3e38f, sum = 0;
    if (bias) FOR_EACH(i, width, ) terms[i] = wide(logits[i]) + bias[i];
    else FOR_EACH(i, width, ) terms[i] = wide(logits[i]);
    FOR_EACH(i, width, reduction(max : top)) top = terms[i] > top ? terms[i] : top;
    if (here()) picked = terms[target], terms[target] = -__builtin_inff();
    FOR_EACH(i, width, reduction(+ : sum)) sum += terms[i] = exponential(terms[i] - top);
    largest = top, others = sum;
  }

  INLINE bool here() { return 0 <= target && target < width; }
  INLINE float total() { return others + (here() ? exponential(picked - largest) : 0); }

  INLINE void overwrite(float scale_of_others, float at_target) {
    T* to = logits;
    const float* from = terms;
    FOR_EACH(i, width, ) put(to + i, from[i] * scale_of_others);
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

#define EXPORT(name)                                  \
  extern "C" {                                        \
  void* name##_fp32 = (void*)name<fp32>;              \
  void* name##_bf16 = (void*)name<bf16>;              \
  }
EXPORT(normed) EXPORT(normed_backward) EXPORT(rotated) EXPORT(rotated_backward) EXPORT(added)
EXPORT(gated) EXPORT(gated_backward) EXPORT(dequantized) EXPORT(to_errors) EXPORT(to_shares)
