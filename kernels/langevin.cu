// The complete position update of Denoising-GS, in one pass over the Gaussians.
#include "common.cuh"

struct Vector {
    float x, y, z;
};

INLINE Vector operator+(Vector a, Vector b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
INLINE Vector operator*(Vector a, Vector b) { return {a.x * b.x, a.y * b.y, a.z * b.z}; }
INLINE Vector operator*(float k, Vector a) { return {k * a.x, k * a.y, k * a.z}; }
INLINE Vector compute_cross(Vector a, Vector b) {
    return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}
template <typename Function>
INLINE Vector map_vector(Vector a, Function f) {
    return {f(a.x), f(a.y), f(a.z)};
}

// Each input is read once, so streaming loads avoid evicting the shifts, which the next kernel reads.
INLINE Vector load_vector(Input vectors, int start) {
    return {__ldcs(vectors + start), __ldcs(vectors + start + 1), __ldcs(vectors + start + 2)};
}

INLINE float clamp_max(float value, float limit) { return value > limit ? limit : value; }  // unlike fminf, keeps NaN

INLINE float apply_sigmoid(float value) { return 1 / (1 + expf(-value)); }

INLINE Vector rotate_vector(float real, Vector axis, Vector vector) {
    const Vector cross_term = 2 * compute_cross(axis, vector);
    return vector + real * cross_term + compute_cross(axis, cross_term);
}

// One-hot mask of the largest absolute component. Ties go to the first.
INLINE Vector mask_dominant_axis(Vector vector) {
    const float x = fabsf(vector.x), y = fabsf(vector.y), z = fabsf(vector.z);
    const bool first = x >= y && x >= z, second = !first && y >= z;
    return {float(first), float(second), float(!first && !second)};
}

// Three standard normal numbers, by Philox4x32-10 (Salmon et al., 2011) and the Box-Muller transform.
INLINE Vector sample_normal(unsigned long long seed, unsigned row) {
    unsigned a = row, b = 0, c = 0, d = 0, low_key = seed, high_key = seed >> 32;
#pragma unroll
    for (int round = 0; round < 10; round++, low_key += 0x9E3779B9u, high_key += 0xBB67AE85u) {
        const unsigned long long first = 0xD2511F53ull * a, second = 0xCD9E8D57ull * c;
        a = unsigned(second >> 32) ^ b ^ low_key, b = second;
        c = unsigned(first >> 32) ^ d ^ high_key, d = first;
    }
    const auto get_radius = [](unsigned bits) { return sqrtf(-2 * logf((bits + 1.0f) * 0x1p-32f)); };
    const auto get_angle = [](unsigned bits) { return int(bits) * (3.14159265f * 0x1p-31f); };
    const float radius = get_radius(a), angle = get_angle(b);
    return {radius * __cosf(angle), radius * __sinf(angle), get_radius(c) * __cosf(get_angle(d))};
}

// For noise only, the five pointers from `mean_gradients` on are null. A null `stepped_rows` means all rows.
KERNEL(ELEMENTWISE_BLOCK_SIZE) langevin_shift(
    Input log_scales, Input quaternions, Input opacity_logits,
    Input mean_gradients, Input mean_momenta, Input mean_variances, Input scale_gradients, Input scale_variances,
    const bool* stepped_rows, Output shifts,
    float drift, float denoise, float noise, float noise_limit, float variance_correction, float eps,
    unsigned long long seed, int count
) {
    const int row = blockIdx.x * ELEMENTWISE_BLOCK_SIZE + threadIdx.x;
    if (row >= count) return;
    const float w = __ldcs(quaternions + 4 * row);
    const Vector imaginary = load_vector(quaternions, 4 * row + 1), squares = imaginary * imaginary;
    const Vector log_scale = noise != 0 ? load_vector(log_scales, 3 * row) : Vector{};
    const float logit = noise != 0 ? __ldcs(opacity_logits + row) : 0.0f;
    Vector gradient = {}, momentum = {}, variance = {}, scale_gradient = {}, scale_variance = {};
    if (mean_gradients) {
        gradient = load_vector(mean_gradients, 3 * row), momentum = load_vector(mean_momenta, 3 * row);
        variance = load_vector(mean_variances, 3 * row);
        scale_gradient = load_vector(scale_gradients, 3 * row), scale_variance = load_vector(scale_variances, 3 * row);
    }

    const float inverse_length = 1 / fmaxf(sqrtf(w * w + squares.x + squares.y + squares.z), 1e-12f);
    const float real = w * inverse_length;
    const Vector axis = inverse_length * imaginary;
    Vector local = {}, world = {};
    if (mean_gradients) {
        const auto invert_rms = [=](float value) { return 1 / (sqrtf(value / variance_correction) + eps); };
        const auto get_strength = [](float ratio) { return clamp_max(fabsf(ratio), 1); };
        const float row_mask = !stepped_rows || stepped_rows[row];
        const Vector local_gradient = rotate_vector(real, -1 * axis, gradient);
        const Vector shared_axis = mask_dominant_axis(local_gradient) * mask_dominant_axis(scale_gradient);
        world = -drift * row_mask * (momentum * map_vector(variance, invert_rms));
        local = -denoise * row_mask * map_vector(local_gradient, get_sign) * shared_axis *
                map_vector(scale_gradient * map_vector(scale_variance, invert_rms), get_strength);
    }
    if (noise != 0) {
        const float gated_noise = noise * apply_sigmoid(GATE_STEEPNESS * (GATE_OPACITY - apply_sigmoid(logit)));
        const auto get_std = [=](float log_value) {
            return clamp_max(expf(log_value) * gated_noise, noise_limit) * expf(log_value);
        };
        local = local + map_vector(log_scale, get_std) * sample_normal(seed, row);
    }
    Vector shift = rotate_vector(real, axis, local) + world;
    if (!is_finite(shift.x + shift.y + shift.z)) shift = {};
    shifts[3 * row] = shift.x, shifts[3 * row + 1] = shift.y, shifts[3 * row + 2] = shift.z;
}
