// Projects Gaussians to splats, and backpropagates the sums of blending.cu to the rasterizer's inputs.
#include "rasterizer.cuh"

#define MODEL_PARAMETERS                                                                                             \
    Input means, Input scales, Input rotations, Input opacities, Input view, Input projection, int count, int width, \
        int height, float tan_x, float tan_y, float scale_modifier, int antialiasing
#define MODEL_ARGUMENTS                                                                                        \
    means, scales, rotations, opacities, view, projection, count, width, height, tan_x, tan_y, scale_modifier, \
        antialiasing
// The parameters that only the general kernels have.
#define FEATURE_PARAMETERS Input covariances, float dilation, float min_compensation, int is_raw

struct Features {
    const float* covariances = nullptr;  // [N,6]; if given, it replaces `scales` and `rotations`
    float dilation = DILATION, min_compensation = MIN_COMPENSATION;
    int is_raw = 0;  // the inputs are log scales, unnormalized quaternions and opacity logits
};

INLINE float transform_point(Vector point, Input matrix, int column) {
    return dot(point, load_vector(matrix + column, 4)) + matrix[12 + column];
}

// The projection along one screen axis.
struct ScreenAxis {
    float ndc, center, slope, gain;  // `slope` is clamped to the frustum, and `gain` is focal length / depth
    bool is_clamped;
    // The 2D covariance is the Gram matrix of the two axes' `factor`. With a given 3D covariance Σ, `factor` is
    // Σ·jacobian instead.
    Vector jacobian, unit_factor, factor;
};

struct Projection {
    Vector mean, scale, imaginary, axes[3], normal;
    ScreenAxis screen[2];
    float real, inverse_norm, opacity, depth, inverse_depth, inverse_w;
    float raw_xx, raw_yy, raw_determinant;  // before dilation
    float xx, xy, yy, determinant, compensation, p, q, r;
};

INLINE Projection project_gaussian(size_t row, MODEL_PARAMETERS, Features features) {
    Projection g;
    g.mean = load_vector(means + 3 * row), g.opacity = opacities[row];
    if (features.covariances) {
        g.scale = {1, 1, 1}, g.real = 1, g.imaginary = {};
    } else {
        g.scale = load_vector(scales + 3 * row);
        g.real = rotations[4 * row], g.imaginary = load_vector(rotations + 4 * row + 1);
        if (features.is_raw) {
            g.scale = {expf(g.scale.x), expf(g.scale.y), expf(g.scale.z)};
            g.inverse_norm = rsqrtf(fmaxf(g.real * g.real + dot(g.imaginary, g.imaginary), 1e-24f));
            g.real *= g.inverse_norm, g.imaginary = g.inverse_norm * g.imaginary;
            g.opacity = approximate_reciprocal(1 + expf(-g.opacity));
        }
        g.scale = scale_modifier * g.scale;
    }
    const float w = g.real, x = g.imaginary.x, y = g.imaginary.y, z = g.imaginary.z;
    g.axes[0] = {1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)};
    g.axes[1] = {2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)};
    g.axes[2] = {2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)};
    g.depth = transform_point(g.mean, view, 2), g.inverse_depth = approximate_reciprocal(g.depth);
    g.inverse_w = approximate_reciprocal(transform_point(g.mean, projection, 3) + 1e-7f);
#pragma unroll
    for (int index = 0; index < 2; index++) {
        ScreenAxis& s = g.screen[index];
        const float size = index ? height : width, tangent = index ? tan_y : tan_x;
        const float slope = transform_point(g.mean, view, index) * g.inverse_depth;
        s.ndc = transform_point(g.mean, projection, index) * g.inverse_w;
        s.center = 0.5f * ((s.ndc + 1) * size - 1);
        s.slope = clamp(slope, -FRUSTUM_MARGIN * tangent, FRUSTUM_MARGIN * tangent), s.is_clamped = s.slope != slope;
        s.gain = 0.5f * size * approximate_reciprocal(tangent) * g.inverse_depth;
        s.jacobian = s.gain * (load_vector(view + index, 4) - s.slope * load_vector(view + 2, 4));
        s.unit_factor = {dot(s.jacobian, g.axes[0]), dot(s.jacobian, g.axes[1]), dot(s.jacobian, g.axes[2])};
        s.factor = g.scale * s.unit_factor;
        if (features.covariances) {
            const float* c = features.covariances + 6 * row;
            s.factor = {dot(load_vector(c), s.jacobian), dot({c[1], c[3], c[4]}, s.jacobian),
                        dot({c[2], c[4], c[5]}, s.jacobian)};
        }
    }
    const Vector a = g.screen[0].factor, b = g.screen[1].factor;
    g.normal = cross(a, b);  // its squared norm is the determinant before dilation, without cancellation
    g.raw_xx = dot(a, a), g.xy = dot(a, b), g.raw_yy = dot(b, b), g.raw_determinant = dot(g.normal, g.normal);
    if (features.covariances) {
        const Vector j = g.screen[0].jacobian, k = g.screen[1].jacobian;
        g.raw_xx = fmaxf(dot(a, j), 0), g.xy = dot(a, k), g.raw_yy = fmaxf(dot(b, k), 0);
        g.raw_determinant = fmaxf(g.raw_xx * g.raw_yy - g.xy * g.xy, 0);
    }
    g.xx = g.raw_xx + features.dilation, g.yy = g.raw_yy + features.dilation;
    g.determinant = g.raw_determinant + features.dilation * (g.xx + g.yy - features.dilation);
    const float inverse_determinant = approximate_reciprocal(g.determinant), inverse_yy = approximate_reciprocal(g.yy);
    g.compensation = antialiasing ? g.raw_determinant * inverse_determinant : 1;  // squared, and unclamped
    g.p = approximate_root(g.yy * inverse_determinant * (1 / TWO_LN_2)), g.q = -g.p * g.xy * inverse_yy;
    g.r = approximate_root(inverse_yy * (1 / TWO_LN_2));
    return g;
}

// Writes every radius and the visible rows' splats, and zeroes the tile counters.
INLINE void project_row(MODEL_PARAMETERS, int* radii, float4* splats, int* counters, Features features) {
    const int row = blockIdx.x * ROW_THREADS + threadIdx.x;
    for (int tile = row; tile < count_tiles(width) * count_tiles(height); tile += gridDim.x * ROW_THREADS)
        counters[tile * COUNTER_STRIDE] = 0;
    if (row >= count) return;
    // No early exit at the near plane: rows are unordered, so it would only serialize the loads.
    const Projection g = project_gaussian(row, MODEL_ARGUMENTS, features);
    const float x = g.screen[0].center, y = g.screen[1].center, half_difference = 0.5f * (g.xx - g.yy);
    const float spread = approximate_root(fmaxf(0.1f, half_difference * half_difference + g.xy * g.xy));
    const float radius = ceilf(3 * approximate_root(0.5f * (g.xx + g.yy) + spread));
    const Span columns = get_tile_span(x, radius, width), rows = get_tile_span(y, radius, height);
    const bool is_visible = (g.depth > NEAR_PLANE) & is_finite(x + y + radius + g.opacity + g.determinant + g.q) &
                            (columns.first < columns.end) & (rows.first < rows.end);
    radii[row] = is_visible ? int(fminf(radius, 1e9f)) : 0;
    if (!is_visible) return;
    const float log_opacity = __log2f(g.opacity) + 0.5f * __log2f(fmaxf(g.compensation, features.min_compensation));
    splats[2 * row] = {x, y, g.p, g.q}, splats[2 * row + 1] = {g.r, log_opacity, g.depth, g.inverse_depth};
}

KERNEL(ROW_THREADS) project_forward(MODEL_PARAMETERS, int* radii, float4* splats, int* counters) {
    project_row(MODEL_ARGUMENTS, radii, splats, counters, {});
}

KERNEL(ROW_THREADS) project_forward_general(
    MODEL_PARAMETERS, int* radii, float4* splats, int* counters, FEATURE_PARAMETERS
) {
    project_row(MODEL_ARGUMENTS, radii, splats, counters, {covariances, dilation, min_compensation, is_raw});
}

// Copies `width` columns of the warp's staged rows to `output`, unless it is null, with coalesced stores.
template <int MAX_WIDTH>
INLINE void store_rows(Output output, const float* stage, size_t first_row, int row_count, int width = MAX_WIDTH) {
    if (!output || !width) return;
    const unsigned lane = get_lane(), reciprocal = (1u << 20) / width + 1;  // exact for indices below 2²⁰ / width
    const int end = row_count * width - int(lane);
    output += first_row * width + lane, stage += lane;
#pragma unroll
    for (int index = 0; index < MAX_WIDTH * WARP_SIZE; index += WARP_SIZE) {
        const int row = (index + lane) * reciprocal >> 20;
        if (index < end) output[index] = stage[row * (STAGE_STRIDE - width) + index];
    }
}

// `grad_sh` has `sh_width` floats per row, and starts at degree 1 if `has_dc`, else at degree 0.
#define GRADIENT_PARAMETERS                                                                                          \
    Radii radii, Colors colors, Input sums, Input camera, Output grad_means, Output grad_screen, Output grad_scales, \
        Output grad_rotations, Output grad_opacities, Output grad_dc, Output grad_sh, int has_dc, int sh_width,      \
        int term_count
#define GRADIENT_ARGUMENTS                                                                                       \
    radii, colors, sums, camera, grad_means, grad_screen, grad_scales, grad_rotations, grad_opacities, grad_dc,  \
        grad_sh, has_dc, sh_width, term_count

// Writes every element of every non-null gradient once. `sums` has `sum_count` columns.
INLINE void backpropagate_row(
    MODEL_PARAMETERS, GRADIENT_PARAMETERS, Features features, Output grad_covariances, int sum_count, float* stages
) {
    const size_t row = blockIdx.x * ROW_THREADS + threadIdx.x, first_row = row - get_lane();
    float *own = stages + threadIdx.x * STAGE_STRIDE, *stage = own - get_lane() * STAGE_STRIDE;
    Vector grad_color = {}, direction = {};
#pragma unroll
    for (int column = 0; column < 14; column++) own[column] = 0;
    if (row < count && radii[row]) {
        float sum[SUM_COUNT];
#pragma unroll
        for (int index = 0; index < SUM_COUNT; index++) sum[index] = sums[row * sum_count + index];
        const float4 color = colors[3 * row], by_y = colors[3 * row + 1], by_z = colors[3 * row + 2];
        const Projection g = project_gaussian(row, MODEL_ARGUMENTS, features);

        // The gradient of the two covariance factors, computed in the splat's (u, v) frame to avoid cancellation.
        const Vector a = g.screen[0].factor, b = g.screen[1].factor, u = g.p * a + g.q * b, v = g.r * b;
        const float grad_compensation = antialiasing && g.compensation > features.min_compensation ? sum[0] : 0;
        const float uu = TWO_LN_2 * sum[3] - grad_compensation, vv = TWO_LN_2 * sum[5] - grad_compensation;
        const float uv = TWO_LN_2 * sum[4];
        const Vector grad_u = TWO_LN_2 * (uu * u + uv * v), grad_v = TWO_LN_2 * (uv * u + vv * v);
        const float grad_area = grad_compensation ? __fdividef(grad_compensation, g.raw_determinant) : 0;
        const Vector grad_normal = grad_area * g.normal;
        Vector grad_factor[2] = {
            g.p * grad_u + cross(b, grad_normal), g.q * grad_u + g.r * grad_v + cross(grad_normal, a)};
        // Twice the gradient of the 2D covariance.
        const float mixed = g.q * uu + g.r * uv, grad_xx = TWO_LN_2 * g.p * g.p * uu + grad_area * g.raw_yy;
        const float grad_xy = TWO_LN_2 * g.p * mixed - grad_area * g.xy;
        const float grad_yy = TWO_LN_2 * (g.q * mixed + g.r * (g.q * uv + g.r * vv)) + grad_area * g.raw_xx;
        if (features.covariances)
            grad_factor[0] = grad_xx * a + grad_xy * b, grad_factor[1] = grad_xy * a + grad_yy * b;
        const float grad_ndc[2] = {
            0.5f * TWO_LN_2 * width * g.p * sum[1], 0.5f * TWO_LN_2 * height * (g.q * sum[1] + g.r * sum[2])};

        Vector grad_mean = {}, grad_scale = {}, grad_x = {}, grad_y = {}, grad_z = {};  // x, y and z are the axes
        const Vector forward = load_vector(view + 2, 4);
#pragma unroll
        for (int index = 0; index < 2; index++) {
            const ScreenAxis& s = g.screen[index];
            const Vector weights = g.scale * grad_factor[index];
            const Vector grad_jacobian = weights.x * g.axes[0] + weights.y * g.axes[1] + weights.z * g.axes[2];
            grad_scale = grad_scale + scale_modifier * (grad_factor[index] * s.unit_factor);
            grad_x = grad_x + weights.x * s.jacobian, grad_y = grad_y + weights.y * s.jacobian;
            grad_z = grad_z + weights.z * s.jacobian;
            const float grad_slope = s.is_clamped ? 0 : -dot(grad_jacobian, forward);  // divided by s.gain
            const Vector clip_term = load_vector(projection + index, 4) - s.ndc * load_vector(projection + 3, 4);
            const Vector view_term = grad_slope * s.jacobian - dot(grad_jacobian, s.jacobian) * forward;
            grad_mean = grad_mean + g.inverse_depth * view_term + grad_ndc[index] * g.inverse_w * clip_term;
        }
        if (sum_count > DEPTH_SUM)
            grad_mean = grad_mean - sums[row * sum_count + DEPTH_SUM] * g.inverse_depth * g.inverse_depth * forward;

        grad_color = {sum[6], sum[7], sum[8]};
        if (term_count) grad_color = {color.x > 0 ? sum[6] : 0, color.y > 0 ? sum[7] : 0, color.z > 0 ? sum[8] : 0};
        if (term_count > 1) {
            const Vector offset = g.mean - load_vector(camera);
            const float inverse_distance = rsqrtf(dot(offset, offset));
            const Vector grad_direction = {dot(grad_color, {color.w, by_y.w, by_z.w}),
                                           dot(grad_color, {by_y.x, by_y.y, by_y.z}),
                                           dot(grad_color, {by_z.x, by_z.y, by_z.z})};
            direction = inverse_distance * offset;
            grad_mean = grad_mean + inverse_distance * (grad_direction - dot(grad_direction, direction) * direction);
        }

        // With the rotation matrix's gradient G and the quaternion (w, i): ∂w = 2 skew·i, where skew is the axial
        // vector of G − Gᵀ, and ∂i = 2 (w·skew + (G + Gᵀ) i − 2 trace(G) i).
        const Vector skew = {grad_y.z - grad_z.y, grad_z.x - grad_x.z, grad_x.y - grad_y.x}, i = g.imaginary;
        const Vector transposed = {dot(grad_x, i), dot(grad_y, i), dot(grad_z, i)};
        const Vector symmetric = i.x * grad_x + i.y * grad_y + i.z * grad_z + transposed;
        const float grad_real = 2 * dot(skew, i);
        const Vector grad_imaginary = 2 * (g.real * skew + symmetric - 2 * (grad_x.x + grad_y.y + grad_z.z) * i);
        store_vector(own, grad_mean), store_vector(own + 3, {grad_ndc[0], grad_ndc[1], 0});
        store_vector(own + 6, grad_scale), own[9] = grad_real, store_vector(own + 10, grad_imaginary);
        own[13] = sum[0] ? __fdividef(sum[0], g.opacity) : 0;
        if (features.covariances) {
            const Vector j = g.screen[0].jacobian, k = g.screen[1].jacobian;
            const Vector s = grad_xx * j + grad_xy * k, t = grad_xy * j + grad_yy * k;
            const Vector x = s.x * j + t.x * k, y = s.y * j + t.y * k;
            store_vector(own + 6, {0.5f * x.x, x.y, x.z});
            store_vector(own + 9, {0.5f * y.y, y.z, 0.5f * (s.z * j.z + t.z * k.z)});
        } else if (features.is_raw) {
            const float radial = grad_real * g.real + dot(grad_imaginary, i);
            store_vector(own + 6, __fdividef(1, scale_modifier) * (grad_scale * g.scale));
            own[9] = g.inverse_norm * (grad_real - radial * g.real), own[13] = sum[0] * (1 - g.opacity);
            store_vector(own + 10, g.inverse_norm * (grad_imaginary - radial * i));
        }
    }
    const int row_count = min(count - int(first_row), WARP_SIZE);
    __syncwarp();
    store_rows<3>(grad_means, stage, first_row, row_count);
    store_rows<3>(grad_screen, stage + 3, first_row, row_count);
    store_rows<3>(grad_scales, stage + 6, first_row, row_count);
    store_rows<6>(grad_covariances, stage + 6, first_row, row_count);
    store_rows<4>(grad_rotations, stage + 9, first_row, row_count);
    store_rows<1>(grad_opacities, stage + 13, first_row, row_count);
    __syncwarp();
    store_vector(own, (term_count ? SH_DC : 1) * grad_color);
#pragma unroll
    for (int term = 1; term < 16; term++)
        store_vector(own + 3 * term, (term < term_count ? evaluate_basis(term - 1, direction).value : 0) * grad_color);
    __syncwarp();
    store_rows<3>(grad_dc, stage, first_row, row_count);
    store_rows<48>(grad_sh, stage + 3 * has_dc, first_row, row_count, sh_width);
}

KERNEL(ROW_THREADS, 6) project_backward(MODEL_PARAMETERS, GRADIENT_PARAMETERS) {
    __shared__ float stages[ROW_THREADS * STAGE_STRIDE];
    backpropagate_row(MODEL_ARGUMENTS, GRADIENT_ARGUMENTS, {}, nullptr, SUM_COUNT, stages);
}

KERNEL(ROW_THREADS, 5) project_backward_general(
    MODEL_PARAMETERS, GRADIENT_PARAMETERS, FEATURE_PARAMETERS, Output grad_covariances, int sum_count
) {
    __shared__ float stages[ROW_THREADS * STAGE_STRIDE];
    const Features features = {covariances, dilation, min_compensation, is_raw};
    backpropagate_row(MODEL_ARGUMENTS, GRADIENT_ARGUMENTS, features, grad_covariances, sum_count, stages);
}
