// Per-pixel L1 and D-SSIM error, and its gradient.
#include "common.cuh"

constexpr int TAPS = 2 * WINDOW_RADIUS + 1;
constexpr int BLOCK_SIZE = SSIM_TILE_X + 2 * WINDOW_RADIUS;  // one thread per column of the padded tile

// The Gaussian weight by a constexpr Taylor series, so that the weights compile to immediate operands.
INLINE constexpr double evaluate_gaussian(int distance) {
    const double exponent = 0.5 * distance * distance / (double(WINDOW_SIGMA) * WINDOW_SIGMA);
    double sum = 1, term = 1;
    for (int k = 1; k < 40; k++) sum += term *= exponent / k;
    return 1 / sum;
}

struct Weights {
    float data[TAPS] = {};

    __device__ constexpr Weights() {
        double total = 0;
        for (int tap = 0; tap < TAPS; tap++) total += evaluate_gaussian(tap - WINDOW_RADIUS);
        for (int tap = 0; tap < TAPS; tap++) data[tap] = evaluate_gaussian(tap - WINDOW_RADIUS) / total;
    }
};

template <int COUNT>
struct Values {
    float data[COUNT];
};

template <int COUNT>
using Columns = float[COUNT][SSIM_TILE_Y][BLOCK_SIZE];

// Computes zero-padded SSIM window means of the values returned by `read_pixel(pixel)`.
// Calls `write_pixel(row, pixel, means)` for each of this thread's pixels in the tile.
template <int COUNT, typename Read, typename Write>
INLINE void compute_window_means(Columns<COUNT>& columns, int height, int width, Read read_pixel, Write write_pixel) {
    constexpr Weights weights;
    const TileOrigin tile = get_tile_origin(SSIM_TILE_X, SSIM_TILE_Y, width);
    const int x = tile.x + threadIdx.x, read_x = x - WINDOW_RADIUS;

    // Vertical pass: each thread reads each value of its column once, for all rows whose windows contain it.
    Values<COUNT> y_sums[SSIM_TILE_Y] = {};
#pragma unroll
    for (int i = 0; i < SSIM_TILE_Y + TAPS - 1; i++) {
        const int y = tile.y + i - WINDOW_RADIUS;
        const bool inside = read_x >= 0 && read_x < width && y >= 0 && y < height;
        // Reading pixel 0 instead of branching lets all loads be in flight together.
        const Values<COUNT> values = read_pixel(inside ? y * width + read_x : 0);
#pragma unroll
        for (int k = 0; k < COUNT; k++) {
            const float value = inside ? values.data[k] : 0.0f;
#pragma unroll
            for (int row = 0; row < SSIM_TILE_Y; row++)
                if (i >= row && i - row < TAPS)
                    y_sums[row].data[k] = fmaf(weights.data[i - row], value, y_sums[row].data[k]);
        }
    }
#pragma unroll
    for (int row = 0; row < SSIM_TILE_Y; row++)
#pragma unroll
        for (int k = 0; k < COUNT; k++) columns[k][row][threadIdx.x] = y_sums[row].data[k];
    __syncthreads();

    if (threadIdx.x >= SSIM_TILE_X || x >= width) return;
#pragma unroll
    for (int row = 0; row < SSIM_TILE_Y; row++) {
        Values<COUNT> means = {};
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++)
#pragma unroll
            for (int k = 0; k < COUNT; k++) means.data[k] += weights.data[tap] * columns[k][row][threadIdx.x + tap];
        if (tile.y + row < height) write_pixel(row, (tile.y + row) * width + x, means);
    }
}

// `partials` [3,C,H,W] receives SSIM's derivatives with respect to the window means of a, a² and ab. It may be null.
KERNEL(BLOCK_SIZE, 3) error_forward(
    Input first, Input second, Output errors, Output partials, float dssim_weight, int channels, int height, int width
) {
    __shared__ Columns<4> columns;
    const int plane_size = height * width, image_size = channels * plane_size;
    float sums[SSIM_TILE_Y] = {};
#pragma unroll 1
    for (int start = 0; start < image_size; start += plane_size) {
        const auto read_pixel = [&](int pixel) {
            const float a = first[start + pixel], b = second[start + pixel];
            return Values<4>{{a, b, a * a + b * b, a * b}};
        };
        const auto write_pixel = [&](int row, int pixel, const Values<4>& means) {
            const float mean_a = means.data[0], mean_b = means.data[1];
            const float product = mean_a * mean_b, squares = mean_a * mean_a + mean_b * mean_b;
            const float structure = 2 * (means.data[3] - product) + SSIM_C2;
            const float variance_sum = means.data[2] - squares + SSIM_C2;
            const float luminance = 2 * product + SSIM_C1, mean_norm = squares + SSIM_C1;
            const float inverse = __fdividef(1, mean_norm * variance_sum), ssim = luminance * structure * inverse;
            const int index = start + pixel;
            sums[row] += (1 - dssim_weight) * fabsf(first[index] - second[index]) + dssim_weight * (1 - ssim);
            if (start + plane_size == image_size) errors[pixel] = __fdividef(sums[row], channels);
            if (!partials) return;
            partials[index] =
                2 * inverse * (mean_b * (structure - luminance) - mean_a * ssim * (variance_sum - mean_norm));
            partials[image_size + index] = -ssim * mean_norm * inverse;
            partials[2 * image_size + index] = 2 * luminance * inverse;
        };
        compute_window_means<4>(columns, height, width, read_pixel, write_pixel);
        __syncthreads();
    }
}

// The gradient with respect to the first image. blockIdx.y is the channel.
KERNEL(BLOCK_SIZE, 4) error_backward(
    Input first, Input second, Input partials, Input grad_output, Output gradient,
    float dssim_weight, int channels, int height, int width
) {
    __shared__ Columns<3> columns;
    const int start = blockIdx.y * height * width, image_size = channels * height * width;
    const auto read_pixel = [&](int pixel) {
        const int i = start + pixel;
        const float grad = grad_output[pixel];
        return Values<3>{{grad * partials[i], grad * partials[image_size + i], grad * partials[2 * image_size + i]}};
    };
    const auto write_pixel = [&](int, int pixel, const Values<3>& means) {
        const float a = first[start + pixel], b = second[start + pixel];
        const float grad_l1 = get_sign(a - b) * grad_output[pixel];
        const float grad_ssim = means.data[0] + 2 * a * means.data[1] + b * means.data[2];
        gradient[start + pixel] = __fdividef((1 - dssim_weight) * grad_l1 - dssim_weight * grad_ssim, channels);
    };
    compute_window_means<3>(columns, height, width, read_pixel, write_pixel);
}
