// The CUDA built-ins that the kernels use, in plain C++. Included before each kernel source; blocks.cpp runs the grid.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run sequentially. The linker section lets blocks.cpp fill shared memory with NaN before each block.
#define __shared__ static __attribute__((section("shared_memory")))

struct Index {
    unsigned x, y, z;
};
extern Index threadIdx, blockIdx, gridDim;

struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(16) int4 {
    int x, y, z, w;
};

int __syncthreads_or(int predicate, int line = __builtin_LINE());
inline void __syncthreads(int line = __builtin_LINE()) { __syncthreads_or(0, line); }

// Waits for the warp. Returns the `bits` of `source_lane`, or for BALLOT one bit for each lane with nonzero `bits`.
constexpr int BALLOT = -1;
int exchange_bits(unsigned mask, int bits, int source_lane, int line);

template <typename Value>
Value __shfl_sync(unsigned mask, Value value, int source_lane, int line = __builtin_LINE()) {
    return __builtin_bit_cast(Value, exchange_bits(mask, __builtin_bit_cast(int, value), source_lane, line));
}
template <typename Value>
Value __shfl_xor_sync(unsigned mask, Value value, int lane_mask, int line = __builtin_LINE()) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ lane_mask, line);
}
template <typename Value>
Value __shfl_up_sync(unsigned mask, Value value, int distance, int line = __builtin_LINE()) {
    const int lane = threadIdx.x % 32;
    return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane, line);
}
inline unsigned __ballot_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
    return exchange_bits(mask, predicate, BALLOT, line);
}
inline int __any_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
    return __ballot_sync(mask, predicate, line) != 0;
}
inline void __syncwarp(int line = __builtin_LINE()) { __ballot_sync(~0u, 0, line); }

// As in CUDA, the operands are converted to their common type, and a NaN operand is ignored.
template <typename A, typename B, typename Value = std::common_type_t<A, B>>
Value min(A a, B b) {
    return a != a ? b : std::min<Value>(a, b);
}
template <typename A, typename B, typename Value = std::common_type_t<A, B>>
Value max(A a, B b) {
    return a != a ? b : std::max<Value>(a, b);
}
#define __popc __builtin_popcount
inline int __clz(int value) { return value ? __builtin_clz(value) : 32; }
#define __log2f log2f
inline float __fdividef(float a, float b) { return std::fabs(b) > 0x1p126f ? a * 0 : a / b; }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
#define __sinf sinf
#define __cosf cosf
template <typename Value>
Value __ldcs(const Value* address) {
    return *address;
}
inline float atomicAdd(float* address, float value) { return std::exchange(*address, *address + value); }
inline int atomicAdd(int* address, int value) { return std::exchange(*address, *address + value); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

// Binds packed arguments to a kernel. Returns null if `size` does not match the kernel's parameters.
using Binder = std::function<std::function<void()>(const char* bytes, size_t size)>;

bool add_kernel(const char* name, Binder binder);

// Unpacks by the C++ signature, independently of the launcher's PTX parsing.
template <typename... Parameters>
Binder make_binder(void (*kernel)(Parameters...)) {
    return [kernel](const char* bytes, size_t size) -> std::function<void()> {
        size_t end = 0;
        const auto read_argument = [&](auto& value) {
            const size_t start = (end + sizeof value - 1) / sizeof value * sizeof value;
            end = start + sizeof value;
            if (end <= size) std::memcpy(&value, bytes + start, sizeof value);
        };
        std::tuple<Parameters...> arguments;
        std::apply([&](auto&... values) { (read_argument(values), ...); }, arguments);
        if (end != size) return nullptr;
        return [=] { std::apply(kernel, arguments); };
    };
}

enum Order { FORWARD, BACKWARD, SHUFFLED };

// Returns an error message if a GPU would hang or fail, else null.
const char* run_grid(const std::function<void()>& kernel, Index grid, unsigned thread_count, Order order);
