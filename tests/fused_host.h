// A card's threads on the host. Those of a block take turns, each running until its next shuffle or barrier.

#include <math.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define rsqrtf(x) (1 / sqrtf(x))

static unsigned __float_as_uint(float x) { unsigned bits; memcpy(&bits, &x, 4); return bits; }
static float __uint_as_float(unsigned bits) { float x; memcpy(&x, &bits, 4); return x; }

static struct { unsigned x, y; } threadIdx, blockDim, blockIdx, gridDim;
static struct { ucontext_t context; bool runs; float offered; char stack[1 << 16]; } threads[1024];
static ucontext_t scheduler;

static unsigned own() { return threadIdx.y * blockDim.x + threadIdx.x; }
static void __syncthreads() { swapcontext(&threads[own()].context, &scheduler); }

// NaN, unless the mask has both lanes and every lane in it takes part.
static float __shfl_xor_sync(unsigned mask, float value, int apart) {
  threads[own()].offered = value;
  __syncthreads();
  bool valid = mask >> own() % 32 & mask >> (own() ^ apart) % 32 & 1;
  for (unsigned lane = 0; lane < 32; ++lane) valid &= !(mask >> lane & 1) || threads[own() / 32 * 32 + lane].runs;
  value = valid ? threads[own() ^ apart].offered : NAN;
  __syncthreads();
  return value;
}

template <auto kernel> struct Launch;

template <class... Arguments, void (*kernel)(Arguments...)> struct Launch<kernel> {
  static void run(unsigned blocks, unsigned lanes, unsigned teams, Arguments... arguments) {
    auto body = [&] { kernel(arguments...), threads[own()].runs = false; };
    static decltype(body)* current;
    current = &body, gridDim = {blocks, 1}, blockDim = {lanes, teams};
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
      for (auto* each = threads; each < threads + lanes * teams; ++each) {
        getcontext(&each->context);
        each->context.uc_stack.ss_sp = each->stack, each->context.uc_stack.ss_size = sizeof each->stack;
        each->context.uc_link = &scheduler, each->runs = true;
        makecontext(&each->context, [] { (*current)(); }, 0);
      }
      for (unsigned left = 1; left;) {
        left = 0;
        for (unsigned at = 0; at < lanes * teams; ++at) {
          threadIdx = {at % lanes, at / lanes};
          if (threads[at].runs) swapcontext(&scheduler, &threads[at].context), ++left;
        }
      }
    }
  }
};
