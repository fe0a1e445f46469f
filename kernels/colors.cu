// Evaluates the view-dependent colors of the visible Gaussians.
#include "rasterizer.cuh"

// Stages `width` columns of each of the warp's rows in `row_mask` with coalesced loads. Everything else becomes 0.
INLINE void load_rows(float* stage, Input source, int stride, int width, unsigned row_mask) {
    const int lane = get_lane();
    const unsigned low_rows = lane < width ? row_mask : 0, high_rows = lane + WARP_SIZE < width ? row_mask : 0;
#pragma unroll 1
    for (int first = 0; first < WARP_SIZE; first += 16, source += 16 * stride, stage += 16 * STAGE_STRIDE) {
        float low[16], high[16];
#pragma unroll
        for (int row = 0; row < 16; row++) {
            low[row] = low_rows >> first & 1 << row ? (source + lane)[row * stride] : 0;
            high[row] = high_rows >> first & 1 << row ? (source + lane)[row * stride + WARP_SIZE] : 0;
        }
#pragma unroll
        for (int row = 0; row < 16; row++) {
            stage[row * STAGE_STRIDE + lane] = low[row];
            if (lane < 16) stage[row * STAGE_STRIDE + lane + WARP_SIZE] = high[row];
        }
    }
}

// Writes three vectors per visible row: (RGB, ∂R/∂x), (∂RGB/∂y, ∂G/∂x) and (∂RGB/∂z, ∂B/∂x), where (x, y, z) is the
// view direction, so that the backward pass reads no coefficients. If `term_count` is 0, `dc` holds final colors.
KERNEL(ROW_THREADS, 8) compute_colors(
    Radii radii, Input means, Input camera, float4* __restrict__ colors, Input dc, Input rest, int dc_stride,
    int rest_stride, int count, int term_count
) {
    __shared__ float stages[ROW_THREADS * STAGE_STRIDE];
    const int lane = get_lane();
    const size_t row = blockIdx.x * ROW_THREADS + threadIdx.x;
    const bool is_visible = row < count && radii[row];
    const unsigned visible_rows = __ballot_sync(ALL_LANES, is_visible);
    if (!visible_rows) return;
    Vector color = {}, offset = {}, by_x = {}, by_y = {}, by_z = {};
    if (is_visible) color = load_vector(dc + row * dc_stride), offset = load_vector(means + 3 * row);
    if (term_count > 1) {
        float* stage = stages + (threadIdx.x - lane) * STAGE_STRIDE;
        const float* source = rest + (row - lane) * rest_stride;
        if (rest_stride == 45)  // a constant stride needs no address arithmetic
            load_rows(stage, source, 45, 3 * term_count - 3, visible_rows);
        else
            load_rows(stage, source, rest_stride, 3 * term_count - 3, visible_rows);
        __syncwarp();
    }
    if (!is_visible) return;
    if (term_count) {
        color = SH_DC * color + Vector{0.5f, 0.5f, 0.5f};
        if (term_count > 1) {
            offset = offset - load_vector(camera);
            const Vector direction = rsqrtf(dot(offset, offset)) * offset;
#pragma unroll
            for (int term = 0; term < 15; term++) {
                const float* values = stages + threadIdx.x * STAGE_STRIDE + 3 * term;
                const Vector coefficient = {values[0], values[1], values[2]};
                const Basis basis = evaluate_basis(term, direction);
                color = color + basis.value * coefficient, by_x = by_x + basis.gradient.x * coefficient;
                by_y = by_y + basis.gradient.y * coefficient, by_z = by_z + basis.gradient.z * coefficient;
            }
        }
        if (!is_finite(color.x + color.y + color.z)) color = by_x = by_y = by_z = {};
        color = {fmaxf(color.x, 0), fmaxf(color.y, 0), fmaxf(color.z, 0)};
    }
    colors[3 * row] = {color.x, color.y, color.z, by_x.x};
    colors[3 * row + 1] = {by_y.x, by_y.y, by_y.z, by_x.y}, colors[3 * row + 2] = {by_z.x, by_z.y, by_z.z, by_x.z};
}
