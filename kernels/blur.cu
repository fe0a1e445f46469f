// Gaussian blur with a per-pixel σ.
//
// The weights are separable, w(dx)·w(dy), and symmetric in dx. Each thread processes a short column of pixels. It keeps
// w(dx) for several offsets dx in registers and iterates over the window rows, so each symmetric pair of taps is read
// once per column. It also accumulates Σ w·d²·v, which gives the derivative with respect to σ.
#include "common.cuh"

constexpr int CHANNELS = 3;        // channels per block; blockIdx.y indexes the channel groups
constexpr int ROWS = 2;          // pixels per thread
constexpr int CHUNK = 8;         // offsets dx whose weights are in registers at once
constexpr int STAGED_ROWS = 24;  // covers a tile's windows up to radius 8
constexpr int WARP_X = 16;       // pixel columns per warp
constexpr int BLOCK_SIZE = BLUR_TILE_X * BLUR_TILE_Y / ROWS;
constexpr int PITCH = 88;  // row stride of shared memory
static_assert(PITCH >= 2 * (BLUR_TILE_X + CHUNK - 1), "a row holds both strips");
static_assert(PITCH * ROWS % WARP_SIZE == WARP_X, "the two halves of a warp read different banks");
constexpr float LOG2_E = 1.4426950409f;

struct Window {
    float radius;   // −1 for a pixel that is not blurred
    float falloff;  // −log₂(e)/2σ²

    __device__ float get_weight(float distance) const {
        const float exponent = fmaxf(distance * distance * falloff, MIN_LOG_WEIGHT * LOG2_E);
        return fabsf(distance) <= radius ? approximate_exp2(exponent) : 0.0f;
    }
};

INLINE Window make_window(float sigma, int height, int width) {
    if (!(sigma >= MIN_SIGMA)) return {-1.0f, 0.0f};
    const float radius = ceilf(3 * sigma);
    const bool rounded_down = fmaf(3, sigma, -radius) > 0;  // 3σ was rounded down to an integer
    return {fminf(radius + rounded_down, max(height, width)), __fdividef(-0.5f * LOG2_E, sigma * sigma)};
}

struct Sum {
    float total, moment;  // Σ w·v and Σ w·d²·v
};

struct Image {
    Input image, mask;
    int planes[CHANNELS], height, width;
};

// A thread's column of pixels, with the maximum window radius in its warp and in its block.
struct Pixels {
    TileOrigin tile;
    int x, y, warp_radius, block_radius;
    Window windows[ROWS];
};

// The image region in shared memory: a range of rows of a left and a right strip, which may overlap.
struct Stage {
    int top, bottom;
    int first_step, steps;
    int right;  // the column at which the right strip begins
};

template <int PLANES>
using Staged = float[PLANES][STAGED_ROWS][PITCH];

// Stages non-finite values as 0, or an indicator of them if MARK_NON_FINITE. Returns whether there were any.
template <bool MARK_NON_FINITE, int PLANES>
INLINE bool load_stage(Staged<PLANES>& staged, const Image& source, const Stage& stage, int left) {
    constexpr int LOAD_X = 16, LOAD_Y = BLOCK_SIZE / LOAD_X, BATCH = STAGED_ROWS / LOAD_Y;
    bool any_non_finite = false;
#pragma unroll 1
    for (int column = threadIdx.x % LOAD_X; column < stage.right + BLUR_TILE_X + stage.steps - 1; column += LOAD_X) {
        const int shift = column < stage.right ? 1 - stage.steps - stage.first_step : stage.first_step - stage.right;
        const int x = left + column + shift;
        float values[BATCH][CHANNELS], masks[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int y = stage.top + threadIdx.x / LOAD_X + i * LOAD_Y;
            const bool inside = y < stage.bottom && x >= 0 && x < source.width;
            masks[i] = PLANES > CHANNELS && inside ? fmaxf(source.mask[y * source.width + x], 0.0f) : 1.0f * inside;
#pragma unroll
            for (int c = 0; c < CHANNELS; c++)
                values[i][c] = inside ? source.image[source.planes[c] + y * source.width + x] : 0.0f;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int row = threadIdx.x / LOAD_X + i * LOAD_Y;
#pragma unroll
            for (int c = 0; c < CHANNELS; c++) {
                const float value = PLANES == CHANNELS ? values[i][c] : masks[i] > 0 ? values[i][c] * masks[i] : 0.0f;
                const bool non_finite = !is_finite(value);
                any_non_finite |= non_finite;
                staged[c][row][column] = MARK_NON_FINITE ? float(non_finite) : non_finite ? 0.0f : value;
            }
            if constexpr (PLANES > CHANNELS) staged[CHANNELS][row][column] = masks[i];
        }
    }
    return any_non_finite;
}

// Accumulates the stage's offsets into `sums`, with the shortest unrolled loop that covers the warp's radius.
template <int STEPS, int PLANES>
INLINE void accumulate_steps(
    Sum (&sums)[ROWS][PLANES], const Staged<PLANES>& staged, const Stage& stage, const Pixels& pixels
) {
    const int column = pixels.x - pixels.tile.x, y = pixels.y, warp_radius = pixels.warp_radius;
    if constexpr (STEPS > 2)
        if (warp_radius < stage.first_step + STEPS - 2) return accumulate_steps<STEPS - 2>(sums, staged, stage, pixels);
    float wx[ROWS][STEPS], squares[STEPS];
#pragma unroll
    for (int k = 0; k < STEPS; k++) {
        const float dx = stage.first_step + k;
        const float factor = k == 0 && dx == 0 ? 0.5f : 1.0f;  // the center tap is read twice
        squares[k] = dx * dx;
#pragma unroll
        for (int p = 0; p < ROWS; p++) wx[p][k] = factor * pixels.windows[p].get_weight(dx);
    }
#pragma unroll 1
    for (int row = max(stage.top, y - warp_radius); row < min(stage.bottom, y + ROWS + warp_radius); row++) {
        float wy[ROWS], y_squares[ROWS];
#pragma unroll
        for (int p = 0; p < ROWS; p++) {
            const float dy = float(row - y) - p;
            wy[p] = pixels.windows[p].get_weight(dy);
            y_squares[p] = dy * dy;
        }
#pragma unroll
        for (int c = 0; c < PLANES; c++) {
            const float (&taps)[PITCH] = staged[c][row - stage.top];
            Sum line[ROWS];
#pragma unroll
            for (int k = 0; k < STEPS; k++) {
                const float pair = taps[column + stage.steps - 1 - k] + taps[stage.right + column + k];
                const float pair_moment = pair * squares[k];
#pragma unroll
                for (int p = 0; p < ROWS; p++) {
                    line[p].total = k ? fmaf(wx[p][k], pair, line[p].total) : wx[p][k] * pair;
                    line[p].moment = k ? fmaf(wx[p][k], pair_moment, line[p].moment) : wx[p][k] * pair_moment;
                }
            }
#pragma unroll
            for (int p = 0; p < ROWS; p++) {
                sums[p][c].total += wy[p] * line[p].total;
                sums[p][c].moment += wy[p] * fmaf(y_squares[p], line[p].total, line[p].moment);
            }
        }
    }
}

// Without a mask, the weight sums are products of 1D sums along x and y.
INLINE Sum sum_weights(const Window& window, int x, int y, int height, int width) {
    Sum sum_x = {1, 0}, sum_y = {1, 0};
#pragma unroll 1
    for (int d = 1; d <= int(window.radius); d++) {
        const float weight = window.get_weight(d), square = float(d) * float(d);
        const float along_x = (d <= x ? weight : 0.0f) + (d < width - x ? weight : 0.0f);
        const float along_y = (d <= y ? weight : 0.0f) + (d < height - y ? weight : 0.0f);
        sum_x = {sum_x.total + along_x, fmaf(along_x, square, sum_x.moment)};
        sum_y = {sum_y.total + along_y, fmaf(along_y, square, sum_y.moment)};
    }
    return {sum_x.total * sum_y.total, sum_x.moment * sum_y.total + sum_x.total * sum_y.moment};
}

INLINE Pixels assign_pixels(Input sigmas, Input mask, int height, int width) {
    __shared__ int warp_radii[BLOCK_SIZE / WARP_SIZE];
    // Each warp covers a compact patch, because its largest radius determines the cost of all its pixels.
    const int warp = threadIdx.x / WARP_SIZE, lane = threadIdx.x % WARP_SIZE, warps_per_row = BLUR_TILE_X / WARP_X;
    const TileOrigin tile = get_tile_origin(BLUR_TILE_X, BLUR_TILE_Y, width);
    const int x = tile.x + warp % warps_per_row * WARP_X + lane % WARP_X;
    const int y = tile.y + (warp / warps_per_row * (WARP_SIZE / WARP_X) + lane / WARP_X) * ROWS;
    Pixels pixels = {tile, x, y, -1, -1, {}};
    float sigma[ROWS];
#pragma unroll
    for (int p = 0; p < ROWS; p++) {
        const bool is_active = x < width && y + p < height && (!mask || mask[(y + p) * width + x] > 0);
        sigma[p] = is_active ? sigmas[(y + p) * width + x] : 0.0f;
    }
#pragma unroll
    for (int p = 0; p < ROWS; p++) {
        pixels.windows[p] = make_window(sigma[p], height, width);
        pixels.warp_radius = max(pixels.warp_radius, int(pixels.windows[p].radius));
    }
    pixels.warp_radius = reduce_warp_max(pixels.warp_radius);
    if (lane == 0) warp_radii[warp] = pixels.warp_radius;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < BLOCK_SIZE / WARP_SIZE; i++) pixels.block_radius = max(pixels.block_radius, warp_radii[i]);
    return pixels;
}

// Returns whether the block read a non-finite value.
template <int MAX_STEPS, bool MARK_NON_FINITE, int PLANES>
INLINE bool sum_windows(
    Sum (&sums)[ROWS][PLANES], Staged<PLANES>& staged, const Image& source, const Pixels& pixels
) {
    const int first_row = max(0, pixels.tile.y - pixels.block_radius);
    const int end_row = min(source.height, pixels.tile.y + BLUR_TILE_Y + pixels.block_radius);
    bool any_non_finite = false;
    for (int step = 0; step <= pixels.block_radius; step += MAX_STEPS) {
        const int steps = min(MAX_STEPS, (pixels.block_radius - step + 2) / 2 * 2);
        const int right = min(BLUR_TILE_X, 2 * step) + steps - 1;
        for (int top = first_row; top < end_row; top += STAGED_ROWS) {
            const Stage stage = {top, min(top + STAGED_ROWS, end_row), step, steps, right};
            __syncthreads();
            any_non_finite |= __syncthreads_or(load_stage<MARK_NON_FINITE>(staged, source, stage, pixels.tile.x));
            if (step <= pixels.warp_radius) accumulate_steps<MAX_STEPS>(sums, staged, stage, pixels);
        }
    }
    return any_non_finite;
}

// With a mask, the plane after the color channels holds the mask.
template <int PLANES>
INLINE void gather_blur(
    Staged<PLANES>& staged, Input image, Input sigmas, Input mask, Output blurred, Output derivatives,
    Output weight_sums, int channels, int height, int width
) {
    Image source = {image, mask, {}, height, width};
#pragma unroll
    for (int c = 0; c < CHANNELS; c++)
        source.planes[c] = min(int(blockIdx.y) * CHANNELS + c, channels - 1) * height * width;
    const Pixels pixels = assign_pixels(sigmas, mask, height, width);
    const int x = pixels.x, y = pixels.y;

    Sum sums[ROWS][PLANES] = {};
    const bool any_non_finite = sum_windows<CHUNK, false>(sums, staged, source, pixels);
#pragma unroll
    for (int p = 0; p < ROWS; p++) {
        if (x >= width || y + p >= height) continue;
        const Window window = pixels.windows[p];
        const bool unblurred = window.radius < 0;
        const Sum weights = PLANES > CHANNELS ? sums[p][PLANES - 1] : sum_weights(window, x, y + p, height, width);
        const float inverse = __fdividef(1, weights.total), precision = window.falloff * (-2 / LOG2_E);  // 1/σ²
        const float sigma_factor = inverse * precision * precision * rsqrtf(fmaxf(precision, 1e-30f));
        if (weight_sums && blockIdx.y == 0) weight_sums[(y + p) * width + x] = unblurred ? 0.0f : weights.total;
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) {
            const int index = source.planes[c] + (y + p) * width + x;
            const float mean = sums[p][c].total * inverse;
            blurred[index] = unblurred ? image[index] : mean;
            if (derivatives)
                derivatives[index] = unblurred ? 0.0f : (sums[p][c].moment - mean * weights.moment) * sigma_factor;
        }
    }
    if (!any_non_finite) return;

    // Non-finite values were staged as 0, since 0·NaN would spread. Write NaN only where a window contains one.
    Sum marks[ROWS][PLANES] = {};
    sum_windows<2, true>(marks, staged, source, pixels);
#pragma unroll
    for (int p = 0; p < ROWS; p++)
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) {
            if (!(marks[p][c].total > 0)) continue;
            const int index = source.planes[c] + (y + p) * width + x;
            blurred[index] = make_nan();
            if (derivatives) derivatives[index] = make_nan();
        }
}

// `derivatives` and `weight_sums` may be null.
KERNEL(BLOCK_SIZE, 5) blur_gather(
    Input image, Input sigmas, Input mask, Output blurred, Output derivatives, Output weight_sums,
    int channels, int height, int width
) {
    __shared__ Staged<CHANNELS> staged;
    gather_blur<CHANNELS>(staged, image, sigmas, nullptr, blurred, derivatives, weight_sums, channels, height, width);
}

KERNEL(BLOCK_SIZE, 4) blur_gather_masked(
    Input image, Input sigmas, Input mask, Output blurred, Output derivatives, Output weight_sums,
    int channels, int height, int width
) {
    __shared__ Staged<CHANNELS + 1> staged;
    gather_blur<CHANNELS + 1>(staged, image, sigmas, mask, blurred, derivatives, weight_sums, channels, height, width);
}

KERNEL(ELEMENTWISE_BLOCK_SIZE) blur_sigma_gradient(
    Input grad_output, Input derivatives, Output gradient, int channels, int plane_size
) {
    const unsigned pixel = blockIdx.x * ELEMENTWISE_BLOCK_SIZE + threadIdx.x;
    if (pixel >= unsigned(plane_size)) return;
    float sum = 0;
#pragma unroll 3
    for (int c = 0; c < channels; c++) sum += grad_output[c * plane_size + pixel] * derivatives[c * plane_size + pixel];
    gradient[pixel] = sum;
}

constexpr int SOURCE_COUNT = SCATTER_TILE * SCATTER_TILE;

// The transpose of the blur: adds each pixel of `values` to its whole window. blockIdx.y is the channel.
KERNEL(SOURCE_COUNT) blur_scatter(Input values, Input sigmas, float* scattered, int height, int width) {
    __shared__ Window windows[SOURCE_COUNT];
    __shared__ float sources[SOURCE_COUNT];
    const TileOrigin tile = get_tile_origin(SCATTER_TILE, SCATTER_TILE, width);
    const int x = tile.x + threadIdx.x % SCATTER_TILE, y = tile.y + threadIdx.x / SCATTER_TILE;
    const int plane = blockIdx.y * height * width;
    const bool inside = x < width && y < height;
    const float value = inside ? values[plane + y * width + x] : 0.0f;
    windows[threadIdx.x] = make_window(inside ? sigmas[y * width + x] : 0.0f, height, width);
    sources[threadIdx.x] = is_finite(value) ? value : make_nan();
    __syncthreads();

    int radius = -1;
    for (int source = 0; source < SOURCE_COUNT; source++) radius = max(radius, int(windows[source].radius));
    const int left = max(0, tile.x - radius), columns = min(width, tile.x + SCATTER_TILE + radius) - left;
    const int top = max(0, tile.y - radius), rows = min(height, tile.y + SCATTER_TILE + radius) - top;
    for (int target = threadIdx.x; radius >= 0 && target < rows * columns; target += SOURCE_COUNT) {
        const int u = left + target % columns, v = top + target / columns;
        float sum = 0;
#pragma unroll 8
        for (int source = 0; source < SOURCE_COUNT; source++) {
            const float dx = u - tile.x - source % SCATTER_TILE, dy = v - tile.y - source / SCATTER_TILE;
            const Window window = windows[source];
            if (fmaxf(fabsf(dx), fabsf(dy)) <= window.radius)
                sum += sources[source] * approximate_exp2((dx * dx + dy * dy) * window.falloff);
        }
        if (sum != 0) atomicAdd(scattered + plane + v * width + u, sum);
    }
}
