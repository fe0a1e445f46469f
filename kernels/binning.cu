// Builds each tile's list of splats, sorted by depth. Kernels appear in launch order.
#include "rasterizer.cuh"

constexpr int BIN_THREADS = 256, SCAN_THREADS = 1024, SORT_THREADS = 256, SORT_BITS = 12;

// Returns the sum of `value` over the threads up to and including this one. `warp_sums` is in shared memory.
template <int WARP_COUNT>
INLINE unsigned scan_block(unsigned value, int (&warp_sums)[WARP_COUNT]) {
#pragma unroll
    for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
        const unsigned other = __shfl_up_sync(ALL_LANES, value, distance);
        if (get_lane() >= distance) value += other;
    }
    if (get_lane() == WARP_SIZE - 1) warp_sums[threadIdx.x / WARP_SIZE] = value;
    __syncthreads();
#pragma unroll
    for (int warp = 1; warp < WARP_COUNT; warp++) value += threadIdx.x >= warp * WARP_SIZE ? warp_sums[warp - 1] : 0;
    return value;
}

// The region where alpha ≥ 1/255. For t in [−1, 1], its boundary is
// (x + shear·t ± half_width·√(1 − t²), y + t / y_scale). The rightmost point has t = peak.
struct alignas(16) Footprint {
    float x, y, shear, half_width, y_scale, peak;
    unsigned depth_bits;
    int first_tile_x, first_tile_y, column_count, first_candidate;
};

// Returns one bit per patch of the tile that the footprint overlaps, in row-major order. The explicit fmaf leaves the
// compiler no choice of rounding, so the counting and scattering passes agree.
template <bool HAS_MARGIN>
INLINE unsigned compute_patch_mask(const Footprint& f, int tile_x, int tile_y, float margin) {
    const float x = f.x - tile_x * TILE_SIZE, t = (tile_y * TILE_SIZE - f.y) * f.y_scale;
    unsigned mask = 0;
#pragma unroll
    for (int y = 0; y < TILE_SIZE; y += PATCH_HEIGHT) {
        float top = fmaf(y, f.y_scale, t), bottom = fmaf(y + PATCH_HEIGHT - 1, f.y_scale, t);
        if (HAS_MARGIN) top = fmaf(-margin, f.y_scale, top), bottom = fmaf(margin, f.y_scale, bottom);
        const auto get_extreme = [&](float sign) {  // NaN if these pixel rows miss the footprint
            const float t = clamp(sign * f.peak, top, bottom);
            return fmaf(sign * f.half_width, approximate_root(fmaf(-t, t, 1)), fmaf(f.shear, t, x));
        };
        float left = get_extreme(-1), right = get_extreme(1);
        if (HAS_MARGIN) left -= margin, right += margin;
        if ((left <= PATCH_WIDTH - 1) & (right >= 0)) mask |= 1 << y / PATCH_HEIGHT * 2;
        if ((left <= TILE_SIZE - 1) & (right >= PATCH_WIDTH)) mask |= 2 << y / PATCH_HEIGHT * 2;
    }
    return mask;
}

__shared__ Footprint footprints[BIN_THREADS];
__shared__ int candidate_ends[BIN_THREADS], candidate_sums[BIN_THREADS / WARP_SIZE];

// Increments the counter of each tile that a splat overlaps. Runs twice: with null `keys` to count, and after
// scan_tiles to scatter. The block's (splat, candidate tile) pairs are distributed evenly over its threads.
// `margin` is the largest offset of a ray from its pixel's center.
template <bool HAS_MARGIN>
INLINE void bin_rows(
    Radii radii, Splats splats, int* counters, Key* keys, int count, int width, int height, float margin
) {
    const int row = blockIdx.x * BIN_THREADS + threadIdx.x, radius = row < count ? radii[row] : 0;
    Footprint own = {};
    int candidate_count = 0;
    if (radius) {
        const float4 a = splats[2 * row], b = splats[2 * row + 1];
        const float level = b.y - LOG_MIN_ALPHA + 0.01f, norm = approximate_root(level);  // 0.01 covers rounding
        const float extent_y = norm * approximate_reciprocal(b.x), inverse_p = approximate_reciprocal(a.z);
        const float shear = -a.w * inverse_p * extent_y, half_width = norm * inverse_p;
        const float extent_x = approximate_root(shear * shear + half_width * half_width);
        const auto clip_span = [&](float center, float extent, int size) {
            const Span span = get_tile_span(center, radius, size);
            if (HAS_MARGIN) extent += margin;
            return Span{int(clamp(ceilf(center - extent) / TILE_SIZE, span.first, span.end)),
                        int(clamp(floorf(center + extent) / TILE_SIZE + 1, span.first, span.end))};
        };
        const Span columns = clip_span(a.x, extent_x, width), rows = clip_span(a.y, extent_y, height);
        const unsigned depth_bits = min(__float_as_int(b.z) - __float_as_int(0.125f), (1 << 28) - 1);
        const float peak = 0.999999f * shear * approximate_reciprocal(extent_x);  // under 1 despite rounding
        own = {a.x, a.y, shear, half_width, approximate_reciprocal(extent_y), peak, depth_bits,
               columns.first, rows.first, columns.end - columns.first};
        if (level > 0) candidate_count = max(own.column_count, 0) * max(rows.end - rows.first, 0);
    }
    const int end = scan_block(candidate_count, candidate_sums);
    own.first_candidate = end - candidate_count;
    candidate_ends[threadIdx.x] = end, footprints[threadIdx.x] = own;
    __syncthreads();
    const int total = candidate_ends[BIN_THREADS - 1];
    for (int candidate = threadIdx.x; candidate < total; candidate += BIN_THREADS) {
        int owner = 0;
#pragma unroll
        for (int step = BIN_THREADS / 2; step; step /= 2)
            if (candidate_ends[owner + step - 1] <= candidate) owner += step;
        const Footprint f = footprints[owner];
        const unsigned offset = candidate - f.first_candidate;
        const int tile_x = f.first_tile_x + offset % f.column_count, tile_y = f.first_tile_y + offset / f.column_count;
        const unsigned mask = compute_patch_mask<HAS_MARGIN>(f, tile_x, tile_y, margin);
        if (!mask) continue;
        const int index = atomicAdd(counters + (tile_y * count_tiles(width) + tile_x) * COUNTER_STRIDE, 1);
        const unsigned owner_row = blockIdx.x * BIN_THREADS + owner;
        if (keys) keys[index] = (Key(f.depth_bits) << ROW_BITS | owner_row) << PATCH_COUNT | mask;
    }
}

KERNEL(BIN_THREADS) bin_splats(Radii radii, Splats splats, int* counters, Key* keys, int count, int width, int height) {
    bin_rows<false>(radii, splats, counters, keys, count, width, height, 0);
}

KERNEL(BIN_THREADS) bin_splats_general(
    Radii radii, Splats splats, int* counters, Key* keys, int count, int width, int height, Input margin
) {
    bin_rows<true>(radii, splats, counters, keys, count, width, height, *margin);
}

// One block. Replaces each count with its segment's offset, and lists the segments by descending length class.
// `key_count` becomes −1 if it would exceed MAX_KEY_COUNT.
KERNEL(SCAN_THREADS, 1) scan_tiles(int* counters, int4* segments, int* key_count, int tile_count) {
    __shared__ int class_offsets[SCAN_THREADS], warp_sums[2][SCAN_THREADS / WARP_SIZE];
    const auto get_class = [](int length) { return 255 - (__float_as_int(length + 1.0f) - __float_as_int(1) >> 20); };
    const int chunk = (tile_count + SCAN_THREADS - 1) / SCAN_THREADS;
    const int first = threadIdx.x * chunk, end = min(first + chunk, tile_count);
    class_offsets[threadIdx.x] = 0;
    __syncthreads();
    unsigned sum = 0;
    bool is_overflow = false;  // no tile is long enough to take an offset past MAX_KEY_COUNT and back to 0
    for (int tile = first; tile < end; tile++) {
        const int length = counters[tile * COUNTER_STRIDE];
        sum += length, atomicAdd(class_offsets + get_class(length), 1);
    }
    unsigned offset = scan_block(sum, warp_sums[0]) - sum;
    const int class_size = class_offsets[threadIdx.x];
    class_offsets[threadIdx.x] = scan_block(class_size, warp_sums[1]) - class_size;
    __syncthreads();
    for (int tile = first; tile < end; tile++) {
        const int length = counters[tile * COUNTER_STRIDE];
        segments[atomicAdd(class_offsets + get_class(length), 1)] = {tile, int(offset), int(offset + length), 0};
        counters[tile * COUNTER_STRIDE] = offset, offset += length, is_overflow |= offset > MAX_KEY_COUNT;
    }
    is_overflow = __syncthreads_or(is_overflow);
    if (threadIdx.x == SCAN_THREADS - 1) *key_count = is_overflow ? -1 : offset;
}

// ---- Sorting: a bitonic network whose comparisons all ascend, so that padding keys never move ----

INLINE int swizzle_index(int index) { return index ^ (index >> 3 & 15); }  // no bank conflicts at any key distance

template <int PARTNER>
INLINE void compare_keys(Key (&keys)[8]) {
#pragma unroll
    for (int index = 0; index < 8; index++) {
        const Key a = keys[index], b = keys[index ^ PARTNER], low = a < b ? a : b;
        if (index < (index ^ PARTNER)) keys[index] = low, keys[index ^ PARTNER] = a ^ b ^ low;
    }
}

// Runs the network's steps for the three index bits below `top` in registers. If `top` < 3, the repeated steps have
// no effect. A merge starts by loading its upper half in reverse. With IS_FIRST, this sorts groups of eight keys.
template <bool IS_SHARED, bool IS_FIRST = false>
INLINE void run_sort_steps(Key* keys, int count, int top, bool starts_merge) {
    const auto locate_key = [](int index) { return IS_SHARED ? swizzle_index(index) : index; };  // linear over XOR
    const int shift = max(top - 3, 0), low_bits = (1 << shift) - 1;
    const int bit_0 = locate_key(1 << shift), bit_1 = locate_key(2 << shift);
    const int bit_2 = locate_key(4 << shift | (starts_merge ? low_bits : 0));
    const int reversal = starts_merge ? bit_0 ^ bit_1 : 0;
    for (int group = threadIdx.x;; group += SORT_THREADS) {
        const int base = (group & ~low_bits) << 3 | (group & low_bits);
        if (base >= count) break;
        Key own[8];
        int indices[8];
#pragma unroll
        for (int item = 0; item < 8; item++) {
            indices[item] = locate_key(base) ^ (item & 1 ? bit_0 : 0) ^ (item & 2 ? bit_1 : 0) ^ (item & 4 ? bit_2 : 0);
            const int source = indices[item] ^ (item & 4 ? reversal : 0);
            own[item] = IS_SHARED || source < count ? keys[source] : ~Key(0);
        }
        if (IS_FIRST) compare_keys<1>(own), compare_keys<3>(own), compare_keys<1>(own);
        compare_keys<IS_FIRST ? 7 : 4>(own), compare_keys<2>(own), compare_keys<1>(own);
#pragma unroll
        for (int item = 0; item < 8; item++)
            if (IS_SHARED || indices[item] < count) keys[indices[item]] = own[item];
    }
    __syncthreads();
}

// One block per tile. Steps between keys that are 2^SORT_BITS or more apart run in global memory.
KERNEL(SORT_THREADS, 5) sort_tiles(Segments segments, Key* all_keys) {
    __shared__ Key chunk[1 << SORT_BITS];
    const int4 segment = segments[blockIdx.x];
    const int count = segment.z - segment.y;
    if (count < 2) return;
    Key* keys = all_keys + segment.y;
    const int last_level = max(3, 32 - __clz(count - 1)), chunk_level = min(last_level, SORT_BITS);
    for (int level = chunk_level; level <= last_level; level++) {  // a level merges runs of 2^level keys
        int chunk_top = level;
        for (; chunk_top > SORT_BITS; chunk_top -= 3) run_sort_steps<false>(keys, count, chunk_top, chunk_top == level);
        for (int first = 0; first < count; first += 1 << SORT_BITS) {
            const int size = min(count - first, 1 << SORT_BITS);
#pragma unroll 4
            for (int index = threadIdx.x; index < 1 << chunk_level; index += SORT_THREADS)
                chunk[swizzle_index(index)] = index < size ? keys[first + index] : ~Key(0);
            __syncthreads();
            if (level == chunk_level) run_sort_steps<true, true>(chunk, size, 3, false);
            for (int merge = level == chunk_level ? 4 : level; merge <= level; merge++)
                for (int top = min(merge, chunk_top); top > 0; top -= 3)
                    run_sort_steps<true>(chunk, size, top, top == merge);
            for (int index = threadIdx.x; index < size; index += SORT_THREADS)
                keys[first + index] = chunk[swizzle_index(index)];
            __syncthreads();
        }
    }
}
