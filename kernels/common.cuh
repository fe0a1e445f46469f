// Shared definitions. The launcher rejects tensors with 2³¹ or more elements, so every index fits in an int.
#pragma once

// The launcher reads the block size from the launch bounds.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define INLINE static __device__ __forceinline__

typedef const float* __restrict__ Input;
typedef float* __restrict__ Output;

constexpr int WARP_SIZE = 32;

INLINE float approximate_exp2(float exponent) {
#ifdef __CUDA_ARCH__
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
#else
    return exp2f(exponent);
#endif
}

INLINE float approximate_sqrt(float value) {
#ifdef __CUDA_ARCH__
    float root;
    asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(value));
    return root;
#else
    return sqrtf(value);
#endif
}

INLINE bool is_finite(float value) { return fabsf(value) <= 3.402823466e38f; }

INLINE float make_nan() { return __int_as_float(0x7fc00000); }

INLINE float get_sign(float value) { return (value > 0) - (value < 0); }

INLINE int reduce_warp_max(int value) {
#pragma unroll
    for (int distance = WARP_SIZE / 2; distance; distance /= 2)
        value = max(value, __shfl_xor_sync(~0u, value, distance));
    return value;
}

struct TileOrigin {
    int x, y;
};

// Tiles are indexed by blockIdx.x only, because gridDim.y is limited to 65,535.
INLINE TileOrigin get_tile_origin(int tile_x, int tile_y, int width) {
    const int tiles_per_row = (width - 1) / tile_x + 1;
    return {int(blockIdx.x % tiles_per_row) * tile_x, int(blockIdx.x / tiles_per_row) * tile_y};
}
