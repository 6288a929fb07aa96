// The halves of a block, before its attention and after it. Each runs the other kernels in turn.

// Forward writes `out`, and backward finds its gradient there. What is absent has no address.
template <class T> struct Linear {
  Count outputs;
  T* out;
  const float* bias;
  Matrix weight, up;
  char *grad_weight, *grad_up;
};

// Projections of one input. Their adapters' first matrices are joined in `downs`, which makes `low` of it.
template <class T> struct Group {
  double scale;
  Count count, inputs, rank, ranks;
  Matrix downs;
  char* grad_downs;
  T *low, *grad_low;
  Linear<T> each[3];
};

template <class T> void project(const Group<T>& g, const T* x, Count rows) {
  Matrix of_x = laid(x, g.inputs), low = laid(g.low, g.ranks);
  if (g.ranks) multiply<T>(low, of_x, turned(g.downs), rows, g.ranks, g.inputs);
  for (const Linear<T>* l = g.each; l < g.each + g.count; ++l) {
    Product p{laid(l->out, l->outputs), {(char*)l->bias, 4, 0, 1}, rows, l->outputs, 1, {{of_x, l->weight, g.inputs, 1}}};
    if (l->up.at) p.terms[p.count++] = {low, l->up, g.rank, g.scale}, low = moved(low, 0, g.rank);
    products<T>(&p);
  }
}

// The input's gradient may take its place.
template <class T> void project_backward(const Group<T>& g, T* grad_x, const T* x, Count rows) {
  Matrix of_x = laid(x, g.inputs), low = laid(g.low, g.ranks), grad_low = laid(g.grad_low, g.ranks);
  Product p{laid(grad_x, g.inputs), {}, rows, g.inputs};
  auto learn = [=](char* out, Count size, Matrix grad, Count outputs, Matrix given, Count inputs, double scale) {
    if (out) multiply<T>({out, size, inputs, 1}, turned(grad), given, outputs, inputs, rows, scale);
  };
  Count at = 0;
  for (const Linear<T>* l = g.each; l < g.each + g.count; ++l) {
    Matrix grad = laid(l->out, l->outputs);
    p.terms[p.count++] = {grad, turned(l->weight), l->outputs, 1};
    learn(l->grad_weight, l->weight.size, grad, l->outputs, of_x, g.inputs, 1);
    learn(l->grad_up, l->up.size, grad, l->outputs, moved(low, 0, at), g.rank, g.scale);
    if (l->up.at) multiply<T>(moved(grad_low, 0, at), grad, l->up, rows, g.rank, l->outputs, g.scale), at += g.rank;
  }
  learn(g.grad_downs, g.downs.size, grad_low, g.ranks, of_x, g.inputs, 1);
  if (g.ranks) p.terms[p.count++] = {grad_low, turned(g.downs), g.ranks, 1};
  if (grad_x) products<T>(&p);
}

// A gain's gradient is left in a row for each team.
struct Norm {
  const float* gain;
  float* grads;
};

// Of the queries or the keys. `after` the rotation they are forward's result, or backward's gradient.
template <class T> struct Heads {
  Norm norm;
  T *before, *after;
};

template <class T> struct Opening {
  double eps;
  Count rows, teams, size, positions;
  const float *cosines, *sines;
  Norm norm;
  Heads<T> heads[2];
  const float *x, *grad_around;
  float* grad_x;  // Absent if nothing below is trained.
  T* normed;
  Group<T> qkv;
};

template <class T> void opening(const Opening<T>* h) {
  normed(h->qkv.inputs, 0, h->normed, h->x, h->norm.gain, h->eps, h->rows);
  project(h->qkv, h->normed, h->rows);
  for (Count at = 0; at < 2; ++at) {
    const Heads<T>& own = h->heads[at];
    Count heads = h->qkv.each[at].outputs / h->size;
    rotated(h->size, 0, own.after, own.before, own.norm.gain, h->eps, h->cosines, h->sines, heads, h->positions,
            h->rows * heads);
  }
}

template <class T> void opening_backward(const Opening<T>* h) {
  Count width = h->qkv.inputs;
  for (Count at = 0; at < 2; ++at) {
    const Heads<T>& own = h->heads[at];
    Count heads = h->qkv.each[at].outputs / h->size;
    rotated_backward(h->size, h->teams, h->qkv.each[at].out, own.norm.grads, own.after, own.before, own.norm.gain, h->eps,
                     h->cosines, h->sines, heads, h->positions, h->rows * heads);
  }
  normed(width, 0, h->normed, h->x, h->norm.gain, h->eps, h->rows);
  project_backward(h->qkv, h->grad_x ? h->normed : nullptr, h->normed, h->rows);
  if (h->grad_x)
    normed_backward(width, h->teams, h->grad_x, h->norm.grads, h->normed, h->grad_around, h->x, h->norm.gain, h->eps, h->rows);
}

// The residual stream goes from `x` by `middle` to `out`. In backward the first and the last are gradients.
template <class T> struct Closing {
  double eps;
  Count rows, teams;
  Norm norm;
  float *x, *middle, *out;
  T *mixed, *grad_mixed, *gate, *up, *normed, *gated;
  Group<T> o, gate_up, down;
};

template <class T> void closing(const Closing<T>* h) {
  Count rows = h->rows, width = h->gate_up.inputs, inner = h->down.inputs;
  project(h->o, h->mixed, rows);
  added(width, 0, h->middle, h->x, h->o.each->out, rows * width);
  normed(width, 0, h->normed, h->middle, h->norm.gain, h->eps, rows);
  project(h->gate_up, h->normed, rows);
  gated(inner, 0, h->gated, h->gate, h->up, rows * inner);
  project(h->down, h->gated, rows);
  added(width, 0, h->out, h->middle, h->down.each->out, rows * width);
}

// In fp32, a branch's gradient is the stream's own.
template <class T> void to_branch(T* out, const float* xs, Count width, Count count) {
  if ((void*)out != xs) FOR_NUMBERS(i, i.set(out, i.of(xs)));
}

// The gate's gradient takes the place of `gated`.
template <class T> void closing_backward(const Closing<T>* h) {
  Count rows = h->rows, width = h->gate_up.inputs, inner = h->down.inputs;
  to_branch(h->down.each->out, h->out, width, rows * width);
  gated(inner, 0, h->gated, h->gate, h->up, rows * inner);
  project_backward(h->down, h->gated, h->gated, rows);
  gated_backward(inner, 0, h->gated, h->gate_up.each[1].out, h->gate, h->up, rows * inner);
  normed(width, 0, h->normed, h->middle, h->norm.gain, h->eps, rows);
  project_backward(h->gate_up, h->normed, h->normed, rows);
  normed_backward(width, h->teams, h->x, h->norm.grads, h->normed, h->out, h->middle, h->norm.gain, h->eps, rows);
  to_branch(h->o.each->out, h->x, width, rows * width);
  project_backward(h->o, h->grad_mixed, h->mixed, rows);
}

EXPORT(opening) EXPORT(opening_backward) EXPORT(closing) EXPORT(closing_backward)
