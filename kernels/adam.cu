// One Adam step in a single pass: four reads and three writes per element.
#include "common.cuh"

KERNEL(ELEMENTWISE_BLOCK_SIZE) adam_update(
    Output parameter, Input gradient, Output exp_avg, Output exp_avg_sq,
    float momentum_weight, float variance_weight, float step_size, float variance_scale, float eps, int count
) {
    const int start = blockIdx.x * (ELEMENTWISE_BLOCK_SIZE * ADAM_ITEMS) + threadIdx.x;
    float value[ADAM_ITEMS], grad[ADAM_ITEMS], momentum[ADAM_ITEMS], variance[ADAM_ITEMS];
    // All loads are issued before the first store, so that enough of them are in flight to saturate the memory bus.
#pragma unroll
    for (int item = 0; item < ADAM_ITEMS; item++) {
        const int index = min(start + item * ELEMENTWISE_BLOCK_SIZE, count - 1);
        value[item] = parameter[index], grad[item] = __ldcs(gradient + index);
        momentum[item] = exp_avg[index], variance[item] = exp_avg_sq[index];
    }
#pragma unroll
    for (int item = 0; item < ADAM_ITEMS; item++) {
        const int index = start + item * ELEMENTWISE_BLOCK_SIZE;
        if (index >= count) return;
        const float new_avg = momentum[item] + momentum_weight * (grad[item] - momentum[item]);
        const float new_avg_sq = variance[item] + variance_weight * (grad[item] * grad[item] - variance[item]);
        exp_avg[index] = new_avg, exp_avg_sq[index] = new_avg_sq;
        const float denominator = approximate_sqrt(new_avg_sq) * variance_scale + eps;
        parameter[index] = value[item] - step_size * __fdividef(new_avg, denominator);
    }
}
