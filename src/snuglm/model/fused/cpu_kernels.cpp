// The kernels of `cuda_kernels.cu` for a CPU, with a row's width and the teams before their arguments.
// Gains are fp32.

INLINE float inverse_rms_from(Vector squares, Count width, float eps) {
  return 1 / __builtin_sqrtf(sum_of(squares) / width + eps);
}

template <class X> INLINE float inverse_rms_of(const X* x, Count width, float eps) {
  Vector squares{};
  FOR_SLICES(i, width, squares += i.of(x) * i.of(x));
  return inverse_rms_from(squares, width, eps);
}

// A norm's backward. It is shown all of a row before it turns any of it.
struct ThroughNorm {
  Vector squares{}, alongs{};
  float inverse_rms = 1, along = 0;

  INLINE void see(Vector grad, Vector x, Vector gain) { squares += x * x, alongs += grad * gain * x; }

  INLINE void finish(Count width, float eps) {
    inverse_rms = inverse_rms_from(squares, width, eps), along = sum_of(alongs) * inverse_rms * inverse_rms / width;
  }

  // Returns the gradient of the input, and adds to the gain's.
  template <class X> INLINE Vector turned(Slice i, Vector grad, const X* x, const float* gain, float* grad_gain) {
    if (grad_gain) i.set(grad_gain, i.of(grad_gain) + grad * i.of(x) * inverse_rms);
    return (grad * i.of(gain) - along * i.of(x)) * inverse_rms;
  }
};

template <class T> void normed(Count width, Count teams, T* out, const float* xs, const float* gain, float eps, Count rows) {
  FOR_ROWS(row, rows, rows * width) {
    const float* x = xs + row * width;
    float inverse_rms = inverse_rms_of(x, width, eps);
    FOR_SLICES(i, width, i.set(out + row * width, i.of(x) * inverse_rms * i.of(gain)));
  }
}

template <class T>
void normed_backward(Count width, Count teams, float* out, float* grad_gains, const T* grads, const float* others,
                     const float* xs, const float* gain, float eps, Count rows) {
  in_teams(width, teams, rows, grad_gains, [=](Count row, float* grad_gain) {
    Count first = row * width;
    ThroughNorm norm;
    FOR_SLICES(i, width, norm.see(i.of(grads + first), i.of(xs + first), i.of(gain)));
    norm.finish(width, eps);
    FOR_SLICES(i, width, {
      Vector own = norm.turned(i, i.of(grads + first), xs + first, gain, grad_gain);
      i.set(out + first, others ? own + i.of(others + first) : own);
    });
  });
}

// Of a head's two halves.
struct Pair {
  Vector first, second;
  INLINE Pair rotated(Vector cos, Vector sin) { return {first * cos - second * sin, second * cos + first * sin}; }
};

template <class T>
void rotated(Count width, Count teams, T* out, const T* xs, const float* gain, float eps, const float* cosines,
             const float* sines, Count heads, Count positions, Count rows) {
  FOR_ROWS(token, rows / heads, rows * width) {
    Count half = width / 2, angles = token % positions * width;
    for (Count first = token * heads * width; first < (token + 1) * heads * width; first += width) {
      float inverse_rms = gain ? inverse_rms_of(xs + first, width, eps) : 1;
      FOR_SLICES(i, half, {
        Pair x{i.of(xs + first), i.of(xs + first + half)};
        if (gain) x = {x.first * inverse_rms * i.of(gain), x.second * inverse_rms * i.of(gain + half)};
        x = x.rotated(i.of(cosines + angles), i.of(sines + angles + half));
        i.set(out + first, x.first), i.set(out + first + half, x.second);
      });
    }
  }
}

template <class T>
void rotated_backward(Count width, Count teams, T* out, float* grad_gains, const T* grads, const T* xs, const float* gain,
                      float eps, const float* cosines, const float* sines, Count heads, Count positions,
                      Count rows) {
  in_teams(width, teams, rows / heads, grad_gains, [=](Count token, float* grad_gain) {
    Count half = width / 2, angles = token % positions * width;
    for (Count first = token * heads * width; first < (token + 1) * heads * width; first += width) {
      auto turned_back = [&](Slice i) __attribute__((always_inline)) {
        Pair grad{i.of(grads + first), i.of(grads + first + half)};
        return grad.rotated(i.of(cosines + angles), -i.of(sines + angles + half));
      };
      ThroughNorm norm;
      if (gain) {
        FOR_SLICES(i, half, {
          Pair grad = turned_back(i);
          norm.see(grad.first, i.of(xs + first), i.of(gain));
          norm.see(grad.second, i.of(xs + first + half), i.of(gain + half));
        });
        norm.finish(width, eps);
      }
      FOR_SLICES(i, half, {
        Pair grad = turned_back(i);
        Slice j{half + i.at, i.count};
        i.set(out + first, gain ? norm.turned(i, grad.first, xs + first, gain, grad_gain) : grad.first);
        j.set(out + first, gain ? norm.turned(j, grad.second, xs + first, gain, grad_gain) : grad.second);
      });
    }
  }, heads);
}

#define FOR_NUMBERS(i, ...) \
  FOR_ROWS(row, count / width, count) FOR_SLICES(i, width, i.at += row * width; __VA_ARGS__)

template <class T> void added(Count width, Count teams, float* out, const float* xs, const T* branches, Count count) {
  FOR_NUMBERS(i, i.set(out, i.of(xs) + i.of(branches)));
}

template <class T> INLINE Vector sigmoid(Vector x) { return 1 / (1 + exponential<T>(-x)); }

template <class T> void gated(Count width, Count teams, T* out, const T* gates, const T* ups, Count count) {
  FOR_NUMBERS(i, i.set(out, i.of(gates) * sigmoid<T>(i.of(gates)) * i.of(ups)));
}

template <class T>
void gated_backward(Count width, Count teams, T* grads, T* grad_ups, const T* gates, const T* ups, Count count) {
  FOR_NUMBERS(i, {
    Vector gate = i.of(gates), open = sigmoid<T>(gate), grad = i.of(grads), up = i.of(ups);
    i.set(grad_ups, grad * gate * open), i.set(grads, grad * up * open * (1 + gate * (1 - open)));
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

EXPORT(normed) EXPORT(normed_backward) EXPORT(rotated) EXPORT(rotated_backward) EXPORT(added)
EXPORT(gated) EXPORT(gated_backward) EXPORT(dequantized)
