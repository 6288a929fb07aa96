// All arithmetic is in fp32. T is the type of the products, and G that of a norm's gain.
// A row is shared by LANES threads, each of which reads PACK numbers at once. Norms are compiled for a WIDTH.

typedef long long Count;

template <class T> struct alignas(PACK * sizeof(T)) Stored { T at[PACK]; };

struct Pack {
  float at[PACK] = {};
  Pack() = default;
  template <class T> INLINE explicit Pack(const T* from) {
    Stored<T> stored = *reinterpret_cast<const Stored<T>*>(from);
    for (int i = 0; i < PACK; ++i) at[i] = stored.at[i];
  }
  template <class T> INLINE void store(T* to) const {
    Stored<T> stored;
    for (int i = 0; i < PACK; ++i) stored.at[i] = at[i];
    *reinterpret_cast<Stored<T>*>(to) = stored;
  }
  INLINE float& operator[](int i) { return at[i]; }
};

constexpr int PACKS = (WIDTH + PACK * LANES - 1) / (PACK * LANES);

// A lane's part of a row, in registers. Beyond the row it holds zeros.
struct Row {
  Pack packs[PACKS];
  Row() = default;
  template <class T> INLINE explicit Row(const T* from, int shift = 0) {
#pragma unroll
    for (int p = 0; p < PACKS; ++p)
      if (place(p) < WIDTH) packs[p] = Pack(from + (shift ? (place(p) + shift) % WIDTH : place(p)));
  }
  template <class T> INLINE void store(T* to) const {
#pragma unroll
    for (int p = 0; p < PACKS; ++p)
      if (place(p) < WIDTH) packs[p].store(to + place(p));
  }
  INLINE static int place(int p) { return (p * LANES + threadIdx.x) * PACK; }
  INLINE float& operator[](int i) { return packs[i / PACK][i % PACK]; }
};

#define FOR_LANE(i) _Pragma("unroll") for (int i = 0; i < PACKS * PACK; ++i)
#define FOR_PACK(i) _Pragma("unroll") for (int i = 0; i < PACK; ++i)
#define FOR_ROWS(row, rows) for (Count row = team(); row < rows; row += Count(gridDim.x) * blockDim.y)
#define FOR_PACKS_OF(first, count)                                \
  for (Count first = (team() * LANES + threadIdx.x) * PACK; first < count; \
       first += Count(gridDim.x) * blockDim.y * LANES * PACK)

// The lanes that share a row.
INLINE Count team() { return Count(blockIdx.x) * blockDim.y + threadIdx.y; }

INLINE float summed(float value) {
  return across_lanes(value, [](float a, float b) { return a + b; });
}

INLINE float mean_product(Row& a, Row& b) {
  float total = 0;
  FOR_LANE(i) total += a[i] * b[i];
  return summed(total) / WIDTH;
}

INLINE float inverse_rms_of(Row& x, float eps) { return rsqrtf(mean_product(x, x) + eps); }

// Turns the gradient of a norm's output into that of its input, and adds to the gain's.
template <class G> INLINE void through_norm(Row& grad, Row x, const G* gains, float eps, Row& grad_gain) {
  Row gain(gains);
  float inverse_rms = inverse_rms_of(x, eps);
  FOR_LANE(i) {
    x[i] *= inverse_rms;
    grad_gain[i] += grad[i] * x[i];
    grad[i] *= gain[i];
  }
  float along = mean_product(grad, x);
  FOR_LANE(i) grad[i] = (grad[i] - along * x[i]) * inverse_rms;
}

template <class T, class G> KERNEL normed(T* out, const float* xs, const G* gains, float eps, Count rows) {
  FOR_ROWS(row, rows) {
    Row x(xs + row * WIDTH), gain(gains);
    float inverse_rms = inverse_rms_of(x, eps);
    FOR_LANE(i) x[i] = x[i] * inverse_rms * gain[i];
    x.store(out + row * WIDTH);
  }
}

// `others` is a gradient that the input has already. Each team leaves a row of `grad_gains`.
template <class T, class G>
KERNEL normed_backward(float* out, float* grad_gains, const T* grads, const float* others, const float* xs,
                       const G* gains, float eps, Count rows) {
  Row grad_gain;
  FOR_ROWS(row, rows) {
    Row grad(grads + row * WIDTH), other = others ? Row(others + row * WIDTH) : Row();
    through_norm(grad, Row(xs + row * WIDTH), gains, eps, grad_gain);
    FOR_LANE(i) grad[i] += other[i];
    grad.store(out + row * WIDTH);
  }
  if (grad_gains) grad_gain.store(grad_gains + team() * WIDTH);
}

// A row is one head of one token. Without gains there is no norm.
template <class T, class G>
KERNEL rotated(T* out, const T* xs, const G* gains, float eps, const float* cosines, const float* sines,
               Count heads, Count positions, Count rows) {
  FOR_ROWS(row, rows) {
    Count angles = Count(unsigned(row) / unsigned(heads) % unsigned(positions)) * WIDTH;
    Row x(xs + row * WIDTH), swapped(xs + row * WIDTH, WIDTH / 2), cos(cosines + angles), sin(sines + angles);
    if (gains) {
      Row gain(gains), swapped_gain(gains, WIDTH / 2);
      float inverse_rms = inverse_rms_of(x, eps);
      FOR_LANE(i) x[i] *= inverse_rms * gain[i], swapped[i] *= inverse_rms * swapped_gain[i];
    }
    FOR_LANE(i) x[i] = x[i] * cos[i] + swapped[i] * sin[i];
    x.store(out + row * WIDTH);
  }
}

template <class T, class G>
KERNEL rotated_backward(T* out, float* grad_gains, const T* grads, const T* xs, const G* gains, float eps,
                        const float* cosines, const float* sines, Count heads, Count positions, Count rows) {
  Row grad_gain;
  FOR_ROWS(row, rows) {
    Count angles = Count(unsigned(row) / unsigned(heads) % unsigned(positions)) * WIDTH;
    Row grad(grads + row * WIDTH), swapped(grads + row * WIDTH, WIDTH / 2);
    Row cos(cosines + angles), sin(sines + angles);
    FOR_LANE(i) grad[i] = grad[i] * cos[i] - swapped[i] * sin[i];
    if (gains) through_norm(grad, Row(xs + row * WIDTH), gains, eps, grad_gain);
    grad.store(out + row * WIDTH);
  }
  if (grad_gains) grad_gain.store(grad_gains + team() * WIDTH);
}

template <class T> KERNEL added(float* out, const float* xs, const T* branches, Count count) {
  FOR_PACKS_OF(first, count) {
    Pack x(xs + first), branch(branches + first);
    FOR_PACK(i) x[i] += branch[i];
    x.store(out + first);
  }
}

INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

template <class T> KERNEL gated(T* out, const T* gates, const T* ups, Count count) {
  FOR_PACKS_OF(first, count) {
    Pack gate(gates + first), up(ups + first);
    FOR_PACK(i) up[i] *= gate[i] * sigmoid(gate[i]);
    up.store(out + first);
  }
}

// The gate's gradient takes the place of the product's.
template <class T> KERNEL gated_backward(T* grads, T* grad_ups, const T* gates, const T* ups, Count count) {
  FOR_PACKS_OF(first, count) {
    Pack grad(grads + first), gate(gates + first), up(ups + first), grad_up;
    FOR_PACK(i) {
      float open = sigmoid(gate[i]);
      grad_up[i] = grad[i] * gate[i] * open;
      grad[i] *= up[i] * open * (1 + gate[i] * (1 - open));
    }
    grad.store(grads + first), grad_up.store(grad_ups + first);
  }
}

// A block of NF4 has 32 bytes of codes, the first of a pair in the upper half, and then its scale.
template <class T> KERNEL dequantized(T* out, const unsigned char* blocks, const float* levels, Count count) {
  FOR_PACKS_OF(first, count) {
    const unsigned char* block = blocks + (first >> 6) * 36;
    unsigned codes = reinterpret_cast<const unsigned*>(block)[(first & 63) / 8];
    float scale = reinterpret_cast<const float*>(block)[8];
    Pack weights;
    static_assert(sizeof(T) && PACK == 8, "A word holds eight codes.");
    FOR_PACK(i) weights[i] = levels[codes >> 4 * (i ^ 1) & 15] * scale;
    weights.store(out + first);
  }
}

// One token's logits. The target, which may lie outside them, is kept apart from the others.
template <class T> struct Scores {
  T* logits;
  const float* bias;
  int width;
  Count target;
  float largest, others = 0, picked = 0;  // `others` is the sum of exp(score - largest).

  INLINE Scores(T* logits, const float* bias, int width, Count target, float at_least)
      : logits(logits), bias(bias), width(width), target(target), largest(fmaxf(at_least, -3e38f)) {
    for (int first = threadIdx.x * PACK; first < width; first += LANES * PACK) {
      Pack scores = at(first);
      float before = largest;
      FOR_PACK(i) largest = fmaxf(largest, scores[i]);
      others *= expf(before - largest);
      FOR_PACK(i) {
        if (first + i == target) picked = scores[i];
        else others += expf(scores[i] - largest);
      }
    }
    float own = largest;
    largest = across_lanes(own, [](float a, float b) { return fmaxf(a, b); });
    others = summed(others * expf(own - largest)), picked = summed(picked);
  }

  INLINE bool here() { return 0 <= target && target < width; }
  INLINE float total() { return others + (here() ? expf(picked - largest) : 0); }

  INLINE Pack at(int first) {
    Pack scores(logits + first), added = bias ? Pack(bias + first) : Pack();
    FOR_PACK(i) scores[i] += added[i];
    return scores;
  }

  INLINE void overwrite(float scale_of_others, float at_target) {
    for (int first = threadIdx.x * PACK; first < width; first += LANES * PACK) {
      Pack scores = at(first);
      FOR_PACK(i) scores[i] = first + i == target ? at_target : expf(scores[i] - largest) * scale_of_others;
      scores.store(logits + first);
    }
  }
};

// The logarithm of each target's probability. To `learn`, the logits become their gradient, times `shares`.
// A target outside the vocabulary gives NaN.
template <class T>
KERNEL to_errors(float* log_probs, T* logits, const float* bias, const Count* targets, const float* shares,
                 Count learn, Count width, Count rows) {
  FOR_ROWS(row, rows) {
    Scores<T> scores(logits + row * width, bias, width, targets[row], -3e38f);
    float total = scores.here() ? scores.total() : logf(-1);
    float scale = (shares ? shares[row] : 1) / total;
    if (threadIdx.x == 0) log_probs[row] = scores.picked - scores.largest - logf(total);
    if (learn) scores.overwrite(scale, -scores.others * scale);
  }
}

// A piece of the vocabulary, from `start` on, in a running softmax. `found` has five columns.
template <class T>
KERNEL to_shares(float* found, T* logits, const float* bias, const Count* targets, const float* largest,
                 Count start, Count learn, Count width, Count rows) {
  FOR_ROWS(row, rows) {
    Scores<T> scores(logits + row * width, bias, width, targets[row] - start, largest[row]);
    if (threadIdx.x == 0) {
      float* own = found + 5 * row;
      own[0] = scores.largest, own[1] = scores.picked, own[2] = scores.here();
      own[3] = scores.others, own[4] = scores.total();
    }
    if (learn) scores.overwrite(1 / fmaxf(scores.others, 1e-30f), 0);
  }
}
