// One Adam step in a single pass: four reads and three writes per element.
#include "common.cuh"

#define ADAM_PARAMETERS                                                                                  \
    Output parameter, Input gradient, Output exp_avg, Output exp_avg_sq, float momentum_weight,          \
        float variance_weight, float step_size, float variance_scale, float eps, int count
#define ADAM_ARGUMENTS \
    parameter, gradient, exp_avg, exp_avg_sq, momentum_weight, variance_weight, step_size, variance_scale, eps, count

// Updates the elements for which `is_stepped(index)` is true, and accesses no others.
template <typename Predicate>
INLINE void update_elements(ADAM_PARAMETERS, Predicate is_stepped) {
    const int start = blockIdx.x * (ELEMENTWISE_BLOCK_SIZE * ADAM_ITEMS) + threadIdx.x;
    float value[ADAM_ITEMS], grad[ADAM_ITEMS], momentum[ADAM_ITEMS], variance[ADAM_ITEMS];
    bool is_active[ADAM_ITEMS];
#pragma unroll
    for (int item = 0; item < ADAM_ITEMS; item++)
        is_active[item] = is_stepped(min(start + item * ELEMENTWISE_BLOCK_SIZE, count - 1));
    // All loads are issued before the first store, so that enough of them are in flight to saturate the memory bus.
#pragma unroll
    for (int item = 0; item < ADAM_ITEMS; item++) {
        const int index = min(start + item * ELEMENTWISE_BLOCK_SIZE, count - 1);
        value[item] = is_active[item] ? parameter[index] : 0;
        grad[item] = is_active[item] ? __ldcs(gradient + index) : 0;
        momentum[item] = is_active[item] ? exp_avg[index] : 0;
        variance[item] = is_active[item] ? exp_avg_sq[index] : 0;
    }
#pragma unroll
    for (int item = 0; item < ADAM_ITEMS; item++) {
        const int index = start + item * ELEMENTWISE_BLOCK_SIZE;
        if (index >= count || !is_active[item]) continue;
        const float new_avg = momentum[item] + momentum_weight * (grad[item] - momentum[item]);
        // In torch's order of operations, with which a large gradient neither overflows early nor gives ∞ − ∞.
        const float new_avg_sq = (1 - variance_weight) * variance[item] + variance_weight * grad[item] * grad[item];
        exp_avg[index] = new_avg, exp_avg_sq[index] = new_avg_sq;
        const float denominator = approximate_sqrt(new_avg_sq) * variance_scale + eps;
        parameter[index] = value[item] - step_size * __fdividef(new_avg, denominator);
    }
}

KERNEL(ELEMENTWISE_BLOCK_SIZE) adam_update(ADAM_PARAMETERS) {
    update_elements(ADAM_ARGUMENTS, [](int) { return true; });
}

// Updates the rows of `row_size` elements for which `row_mask` is true.
KERNEL(ELEMENTWISE_BLOCK_SIZE) adam_update_rows(ADAM_PARAMETERS, const bool* __restrict__ row_mask, int row_size) {
    update_elements(ADAM_ARGUMENTS, [=](int index) { return row_mask[unsigned(index) / unsigned(row_size)]; });
}
