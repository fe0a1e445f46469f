// Definitions that the rasterizer's stages share: projection.cu, binning.cu, colors.cu and blending.cu.
//
// A splat stores the Cholesky factor of its conic: at the offset (dx, dy) from its center,
//     log₂(alpha) = log₂(opacity) − u² − v², with u = p·dx + q·dy and v = r·dy.
// Splats are binned into 16×16 tiles. A tile has 2×4 patches of 8×4 pixels, and a patch has one pixel per lane.
// Only buffers that the rasterizer allocates are accessed as vectors, so inputs need no alignment.
// Optional features are in the `_general` instantiations, so that they cost the default kernels nothing.
#pragma once
#include "common.cuh"

typedef unsigned long long Key;             // from the high bits: 0, depth (28), row (27), patch mask (8)
typedef const float4* __restrict__ Splats;  // per row: (x, y, p, q), (r, log₂ opacity, depth, 1 / depth)
typedef const float4* __restrict__ Colors;  // per row and channel: see compute_colors
typedef const int4* __restrict__ Segments;  // per tile, longest first: (tile, first key, end key, 0)
typedef const int* __restrict__ Radii;
typedef const Key* __restrict__ Keys;

constexpr unsigned ALL_LANES = ~0u;
constexpr int PATCH_WIDTH = 8, PATCH_HEIGHT = 4, PATCH_COUNT = 8;
constexpr int ROW_THREADS = 128;
constexpr int STAGE_STRIDE = 49;  // 16 RGB coefficients, padded against bank conflicts
constexpr float LOG_MIN_ALPHA = -7.99435344f, TWO_LN_2 = 1.38629436f, SH_DC = 0.282094792f;

struct Vector {
    float x, y, z;
};
INLINE Vector operator+(Vector a, Vector b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
INLINE Vector operator-(Vector a, Vector b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
INLINE Vector operator*(float s, Vector a) { return {s * a.x, s * a.y, s * a.z}; }
INLINE Vector operator*(Vector a, Vector b) { return {a.x * b.x, a.y * b.y, a.z * b.z}; }
INLINE float dot(Vector a, Vector b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
INLINE Vector cross(Vector a, Vector b) {
    return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}
INLINE Vector load_vector(Input values, size_t step = 1) { return {values[0], values[step], values[2 * step]}; }
INLINE void store_vector(float* out, Vector a, size_t step = 1) { out[0] = a.x, out[step] = a.y, out[2 * step] = a.z; }
INLINE float clamp(float value, float low, float high) { return fminf(fmaxf(value, low), high); }
INLINE int count_tiles(int size) { return (size + TILE_SIZE - 1) / TILE_SIZE; }
INLINE int get_lane() { return threadIdx.x % WARP_SIZE; }

INLINE float approximate_reciprocal(float value) {
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#else
    return 1 / value;
#endif
}

// Unlike approximate_sqrt, this flushes denormals, which saves three instructions.
INLINE float approximate_root(float value) {
#ifdef __CUDA_ARCH__
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#else
    return sqrtf(value);
#endif
}

struct Span {
    int first, end;
};

// Returns the tiles along one axis to which diff_gaussian_rasterization clips a splat.
INLINE Span get_tile_span(float center, float radius, int size) {
    return {int(clamp((center - radius) / TILE_SIZE, 0, count_tiles(size))),
            int(clamp((center + radius + (TILE_SIZE - 1)) / TILE_SIZE, 0, count_tiles(size)))};
}

struct Basis {
    float value;
    Vector gradient;  // only its component tangent to the unit sphere is valid
};

// Returns the real spherical harmonic `term` + 1 at the unit vector `d`. `term` must be a compile-time constant.
INLINE Basis evaluate_basis(int term, Vector d) {
    const float x = d.x, y = d.y, z = d.z, planar = x * x - y * y, polar = 5 * z * z - 1;
    const auto scale = [](float k, float value, Vector gradient) { return Basis{k * value, k * gradient}; };
    switch (term) {
        case 0: return scale(-0.488602512f, y, {0, 1, 0});
        case 1: return scale(0.488602512f, z, {0, 0, 1});
        case 2: return scale(-0.488602512f, x, {1, 0, 0});
        case 3: return scale(1.092548431f, x * y, {y, x, 0});
        case 4: return scale(-1.092548431f, y * z, {0, z, y});
        case 5: return scale(0.315391565f, 3 * z * z - 1, {0, 0, 6 * z});
        case 6: return scale(-1.092548431f, x * z, {z, 0, x});
        case 7: return scale(0.546274215f, planar, {2 * x, -2 * y, 0});
        case 8: return scale(-0.590043590f, y * (3 * x * x - y * y), {6 * x * y, 3 * planar, 0});
        case 9: return scale(2.890611443f, x * y * z, {y * z, x * z, x * y});
        case 10: return scale(-0.457045799f, y * polar, {0, polar, 10 * y * z});
        case 11: return scale(0.373176333f, z * (polar - 2), {0, 0, 3 * polar});
        case 12: return scale(-0.457045799f, x * polar, {polar, 0, 10 * x * z});
        case 13: return scale(1.445305721f, z * planar, {2 * x * z, -2 * y * z, planar});
        default: return scale(-0.590043590f, x * (x * x - 3 * y * y), {3 * planar, -6 * x * y, 0});
    }
}
