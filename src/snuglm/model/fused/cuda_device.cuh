// What `cuda_kernels.cu` needs of the card. NVRTC has no headers, and a toolkit need not be installed.

#define KERNEL __global__ __launch_bounds__(LANES > 128 ? LANES : 128) void
#define INLINE __device__ __forceinline__

typedef float fp32;

struct fp16 {
  unsigned short bits;
  fp16() = default;
  INLINE fp16(float wide) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(wide)); }
  INLINE operator float() const {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
    return wide;
  }
};

struct bf16 {
  unsigned short bits;
  bf16() = default;
  INLINE bf16(float wide) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(wide));
#else
    unsigned all = __float_as_uint(wide);
    bits = wide != wide ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;
#endif
  }
  INLINE operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

// The values of a row's LANES threads, combined in a fixed order. All get the result.
template <class Combine> INLINE float across_lanes(float value, Combine combine) {
  constexpr int IN_WARP = LANES < 32 ? LANES : 32;
  unsigned together = (0xffffffffu >> (32 - IN_WARP)) << (threadIdx.y * LANES % 32);
#pragma unroll
  for (int apart = IN_WARP / 2; apart; apart /= 2)
    value = combine(value, __shfl_xor_sync(together, value, apart));
  if constexpr (LANES > 32) {  // The row has its block to itself.
    __shared__ float of_warps[LANES / IN_WARP];
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warps[0];
#pragma unroll
    for (int warp = 1; warp < LANES / 32; ++warp) value = combine(value, of_warps[warp]);
  }
  return value;
}
