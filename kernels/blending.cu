// Blends each tile's splats front to back, in both passes: image = background + Σ weight·(color − background).
#include "rasterizer.cuh"

// A splat in tile coordinates: u = p·x + q·y + u0 and v = r·y + v0. `color` is relative to the background.
struct alignas(16) Entry {
    float p, q, u0, log_opacity, r, v0;
    unsigned mask, row;
    Vector color;
    float inverse_depth;
};

struct Sample {
    float u, v, unclamped, alpha, transmittance, weight;  // `transmittance` is the value in front of the splat
    bool is_open;                                         // false once the pixel has terminated
};

// A lane's pixels: one in each of its warp's COLUMNS×ROWS patches. The warps of a tile are independent.
// If IS_MASKED, a warp branches over the patches that a splat does not overlap.
template <int COLUMNS, int ROWS, bool IS_MASKED, bool IS_GENERAL>
struct WarpPixels {
    static constexpr int COUNT = COLUMNS * ROWS;
    int left, top, first_patch, width, height;
    float x, y, transmittance[COUNT], ray_x[COUNT], ray_y[COUNT];
    unsigned patch_entries[COUNT], entry_bit;  // one bit per staged entry; uniform, so the branches cannot diverge

    // `ray_offsets` [H,W,2] is optional, and only read if IS_GENERAL.
    __device__ WarpPixels(int tile, int width, int height, Input ray_offsets) : width(width), height(height) {
        const int warp = threadIdx.x / WARP_SIZE, column = warp % (2 / COLUMNS), band = warp / (2 / COLUMNS) * ROWS;
        left = tile % count_tiles(width) * TILE_SIZE, top = tile / count_tiles(width) * TILE_SIZE;
        first_patch = 2 * band + column;
        x = column * PATCH_WIDTH + get_lane() % PATCH_WIDTH, y = band * PATCH_HEIGHT + get_lane() / PATCH_WIDTH;
#pragma unroll
        for (int pixel = 0; pixel < COUNT; pixel++) {
            const int index = get_index(pixel);
            transmittance[pixel] = index >= 0, ray_x[pixel] = get_x(pixel), ray_y[pixel] = get_y(pixel);
            if (IS_GENERAL && ray_offsets && index >= 0)
                ray_x[pixel] += ray_offsets[2 * index], ray_y[pixel] += ray_offsets[2 * index + 1];
        }
    }

    __device__ static int get_patch(int pixel) { return pixel / COLUMNS * 2 + pixel % COLUMNS; }  // from first_patch
    __device__ float get_x(int pixel) const { return pixel % COLUMNS ? x + PATCH_WIDTH : x; }
    __device__ float get_y(int pixel) const { return pixel / COLUMNS ? y + pixel / COLUMNS * PATCH_HEIGHT : y; }

    // Returns the pixel's index in an image plane, or −1 if it is outside the image.
    __device__ int get_index(int pixel) const {
        const int column = left + int(get_x(pixel)), row = top + int(get_y(pixel));
        return column < width && row < height ? row * width + column : -1;
    }

    // Calls `visit(pixel, sample)` and updates the transmittance. The explicit fmaf makes all kernels round alike.
    template <typename Visitor>
    __device__ __forceinline__ void blend_entry(const Entry& entry, Visitor visit) {
#pragma unroll
        for (int pixel = 0; pixel < COUNT; pixel++) {
            if (IS_MASKED && !(patch_entries[pixel] & entry_bit)) continue;
            const float u = fmaf(entry.p, ray_x[pixel], fmaf(entry.q, ray_y[pixel], entry.u0));
            const float v = fmaf(entry.r, ray_y[pixel], entry.v0), front = transmittance[pixel];
            const float log_alpha = fmaf(-u, u, fmaf(-v, v, entry.log_opacity)), power = approximate_exp2(log_alpha);
            const float unclamped = log_alpha >= LOG_MIN_ALPHA ? power : 0, alpha = fminf(unclamped, MAX_ALPHA);
            transmittance[pixel] = fmaf(-alpha, front, front);
            const bool is_open = transmittance[pixel] >= MIN_TRANSMITTANCE;
            visit(pixel, Sample{u, v, unclamped, alpha, front, is_open ? alpha * front : 0, is_open});
        }
    }

    // Calls `visit(entry)` on all lanes for each of keys[first:end] that overlaps a patch with an open pixel.
    template <int UNROLL, typename Visitor>
    __device__ __forceinline__ void visit_entries(
        Keys keys, int first, int end, Splats splats, Colors colors, Vector background, Entry* stages, Visitor visit
    ) {
        const int lane = get_lane();
        Entry* stage = stages + (threadIdx.x - lane);
        Key next = first + lane < end ? keys[first + lane] : 0;
        for (; first < end; first += WARP_SIZE) {
            unsigned open_patches = 0;
#pragma unroll
            for (int pixel = 0; pixel < COUNT; pixel++)
                if (__any_sync(ALL_LANES, transmittance[pixel] >= MIN_TRANSMITTANCE))
                    open_patches |= 1 << get_patch(pixel);
            if (!open_patches) break;
            const unsigned mask = unsigned(next) >> first_patch & open_patches, hits = __ballot_sync(ALL_LANES, mask);
            const unsigned row = next >> PATCH_COUNT & ((1 << ROW_BITS) - 1);
            next = first + WARP_SIZE + lane < end ? keys[first + WARP_SIZE + lane] : 0;
            if (mask) {
                const float4 a = splats[2 * row], b = splats[2 * row + 1], c = colors[3 * row];
                const float dx = left - a.x, dy = top - a.y, u0 = fmaf(a.z, dx, a.w * dy);
                const Vector color = Vector{c.x, c.y, c.z} - background;
                stage[__popc(hits & ((1u << lane) - 1))] = {a.z, a.w, u0, b.y, b.x, b.x * dy, mask, row, color, b.w};
            }
            __syncwarp();
            const int hit_count = __popc(hits);
            const unsigned staged_mask = lane < hit_count ? stage[lane].mask : 0;
#pragma unroll
            for (int pixel = 0; pixel < COUNT * IS_MASKED; pixel++)
                patch_entries[pixel] = __ballot_sync(ALL_LANES, staged_mask & 1 << get_patch(pixel));
            entry_bit = 1;
#pragma unroll UNROLL
            for (int index = 0; index < hit_count; index++, entry_bit *= 2) visit(Entry(stage[index]));
            __syncwarp();
        }
    }
};

// `foreground` is the image minus the background. It is a separate buffer, so callers may edit the image in place.
#define BLEND_PARAMETERS                                                                                        \
    Segments segments, Keys keys, Splats splats, Colors colors, Input background, Output foreground, int width, \
        int height
#define BLEND_ARGUMENTS segments, keys, splats, colors, background, foreground, width, height

constexpr int FORWARD_THREADS = 128, BACKWARD_THREADS = 64;  // a warp has 8×8 pixels, and 16×8

// The zero-initialized `pixel_counts` [N] is optional. It receives the number of pixels into which each row is blended.
template <bool IS_GENERAL>
INLINE void blend_tile(
    BLEND_PARAMETERS, Output image, Output inverse_depth, Input ray_offsets, float* pixel_counts, Entry* stages
) {
    const int4 segment = segments[blockIdx.x];
    const Vector background_color = load_vector(background);
    WarpPixels<1, 2, false, IS_GENERAL> pixels(segment.x, width, height, ray_offsets);
    constexpr int COUNT = decltype(pixels)::COUNT;
    Vector color[COUNT] = {};
    float depth[COUNT] = {};
    const auto blend_entry = [&](const Entry& entry) {
        int pixel_count = 0;
        pixels.blend_entry(entry, [&](int pixel, const Sample& s) {
            color[pixel] = color[pixel] + s.weight * entry.color, depth[pixel] += s.weight * entry.inverse_depth;
            if (IS_GENERAL && pixel_counts) pixel_count += __popc(__ballot_sync(ALL_LANES, s.weight > 0));
        });
        if (IS_GENERAL && pixel_count && !get_lane()) atomicAdd(pixel_counts + entry.row, float(pixel_count));
    };
    pixels.template visit_entries<4>(keys, segment.y, segment.z, splats, colors, background_color, stages, blend_entry);
#pragma unroll
    for (int pixel = 0; pixel < COUNT; pixel++) {
        const int index = pixels.get_index(pixel);
        if (index < 0) continue;
        store_vector(image + index, color[pixel] + background_color, width * height);
        store_vector(foreground + index, color[pixel], width * height);
        inverse_depth[index] = depth[pixel];
    }
}

KERNEL(FORWARD_THREADS) blend_forward(BLEND_PARAMETERS, Output image, Output inverse_depth) {
    __shared__ Entry stages[FORWARD_THREADS];
    blend_tile<false>(BLEND_ARGUMENTS, image, inverse_depth, nullptr, nullptr, stages);
}

KERNEL(FORWARD_THREADS) blend_forward_general(
    BLEND_PARAMETERS, Output image, Output inverse_depth, Input ray_offsets, float* pixel_counts
) {
    __shared__ Entry stages[FORWARD_THREADS];
    blend_tile<true>(BLEND_ARGUMENTS, image, inverse_depth, ray_offsets, pixel_counts, stages);
}

// A transposed butterfly reduction: returns the warp's sum of values[lane] on the first SIZE lanes.
template <int SIZE, int COUNT = SIZE, int DISTANCE = 1>
INLINE float reduce_sums(float (&values)[SIZE]) {
    const int is_odd = threadIdx.x & DISTANCE;
#pragma unroll
    for (int index = 0; index < (COUNT + 1) / 2; index++) {
        const float even = values[2 * index], odd = values[min(2 * index + 1, COUNT - 1)];
        values[index] = (is_odd ? odd : even) + __shfl_xor_sync(ALL_LANES, is_odd ? even : odd, DISTANCE);
    }
    if constexpr (2 * DISTANCE < WARP_SIZE) reduce_sums<SIZE, (COUNT + 1) / 2, 2 * DISTANCE>(values);
    return values[0];
}

// Accumulates into each row of the zero-initialized `sums`, with g = ∂loss/∂ln(alpha): Σ g·(1, u, v, u², uv, v²) and
// ∂loss/∂RGB. IS_GENERAL adds ∂loss/∂(1 / depth) and the absolute screen gradient. `grad_depth` is optional.
template <bool IS_GENERAL>
INLINE void backpropagate_tile(
    BLEND_PARAMETERS, Input grad_image, float* sums, Input ray_offsets, Input inverse_depth, Input grad_depth,
    Entry* stages
) {
    const int4 segment = segments[blockIdx.x];
    if (segment.y == segment.z) return;
    WarpPixels<2, 2, true, IS_GENERAL> pixels(segment.x, width, height, ray_offsets);
    constexpr int COUNT = decltype(pixels)::COUNT, SIZE = IS_GENERAL ? GENERAL_SUM_COUNT : SUM_COUNT;
    Vector gradient[COUNT];
    float depth_gradient[COUNT] = {};
    float remaining[COUNT];  // the gradient's dot product with the color that is not yet blended
#pragma unroll
    for (int pixel = 0; pixel < COUNT; pixel++) {
        const int index = max(pixels.get_index(pixel), 0);  // a pixel outside the image has no transmittance
        gradient[pixel] = load_vector(grad_image + index, width * height);
        remaining[pixel] = dot(gradient[pixel], load_vector(foreground + index, width * height));
        if (IS_GENERAL && grad_depth)
            depth_gradient[pixel] = grad_depth[index], remaining[pixel] += grad_depth[index] * inverse_depth[index];
    }
    const auto backpropagate_entry = [&](const Entry& entry) {
        float own[SIZE] = {};
        pixels.blend_entry(entry, [&](int pixel, const Sample& s) {
            const Vector& output = gradient[pixel];
            float product = dot(output, entry.color);
            if (IS_GENERAL) product += depth_gradient[pixel] * entry.inverse_depth;
            // As in diff_gaussian_rasterization, the gradient ignores the clamp on alpha.
            const float gain = (s.is_open ? s.unclamped : 0) * approximate_reciprocal(1 - s.alpha);
            const float g = gain * (s.transmittance * product - remaining[pixel]), gu = g * s.u, gv = g * s.v;
            remaining[pixel] -= s.weight * product;
            own[0] += g, own[1] += gu, own[2] += gv, own[3] += gu * s.u, own[4] += gu * s.v, own[5] += gv * s.v;
            own[6] += s.weight * output.x, own[7] += s.weight * output.y, own[8] += s.weight * output.z;
            if constexpr (IS_GENERAL) {
                const float pixel_sum = width * fabsf(entry.p * gu) + height * fabsf(entry.q * gu + entry.r * gv);
                own[DEPTH_SUM] += s.weight * depth_gradient[pixel], own[ABSOLUTE_SUM] += 0.5f * TWO_LN_2 * pixel_sum;
            }
        });
        bool has_gradient = (own[0] != 0) | (own[6] != 0) | (own[7] != 0) | (own[8] != 0);
        if constexpr (IS_GENERAL) has_gradient |= own[DEPTH_SUM] != 0;
        if (!__any_sync(ALL_LANES, has_gradient)) return;
        const float sum = reduce_sums(own);
        if (get_lane() < SIZE) atomicAdd(sums + get_lane() + size_t(entry.row) * SIZE, sum);
    };
    const Vector color = load_vector(background);
    pixels.template visit_entries<1>(keys, segment.y, segment.z, splats, colors, color, stages, backpropagate_entry);
}

KERNEL(BACKWARD_THREADS, 14) blend_backward(BLEND_PARAMETERS, Input grad_image, float* sums) {
    __shared__ Entry stages[BACKWARD_THREADS];
    backpropagate_tile<false>(BLEND_ARGUMENTS, grad_image, sums, nullptr, nullptr, nullptr, stages);
}

KERNEL(BACKWARD_THREADS, 10) blend_backward_general(
    BLEND_PARAMETERS, Input grad_image, float* sums, Input ray_offsets, Input inverse_depth, Input grad_depth
) {
    __shared__ Entry stages[BACKWARD_THREADS];
    backpropagate_tile<true>(BLEND_ARGUMENTS, grad_image, sums, ray_offsets, inverse_depth, grad_depth, stages);
}
