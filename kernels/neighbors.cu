// Exact nearest neighbors by a sweep along the first coordinate, by which the points must be sorted.
#include "common.cuh"

// `points` is [3,count]. Writes each point's ascending squared distances to `distances` [count,NEIGHBOR_COUNT].
KERNEL(ELEMENTWISE_BLOCK_SIZE) find_neighbors(Input points, Output distances, int count) {
    const int index = blockIdx.x * ELEMENTWISE_BLOCK_SIZE + threadIdx.x;
    if (index >= count) return;
    const float *xs = points, *ys = points + count, *zs = ys + count, x = xs[index], y = ys[index], z = zs[index];
    float nearest[NEIGHBOR_COUNT];
#pragma unroll
    for (int rank = 0; rank < NEIGHBOR_COUNT; rank++) nearest[rank] = __int_as_float(0x7f800000);
    // Returns whether points further along the sweep can still be nearer.
    const auto visit_point = [&](int other) {
        if (other < 0 || other >= count) return false;
        const float dx = xs[other] - x, dy = ys[other] - y, dz = zs[other] - z;
        float distance = dx * dx + dy * dy + dz * dz;
        if (distance < nearest[NEIGHBOR_COUNT - 1]) {
#pragma unroll
            for (int rank = 0; rank < NEIGHBOR_COUNT; rank++) {
                const float lower = fminf(nearest[rank], distance);
                distance = fmaxf(nearest[rank], distance), nearest[rank] = lower;
            }
        }
        return dx * dx < nearest[NEIGHBOR_COUNT - 1];
    };
    for (int step = 1; visit_point(index - step) | visit_point(index + step);) step++;
#pragma unroll
    for (int rank = 0; rank < NEIGHBOR_COUNT; rank++) distances[index * NEIGHBOR_COUNT + rank] = nearest[rank];
}
