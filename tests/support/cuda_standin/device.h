// The CUDA built-ins that the kernels use, in plain C++. Included before each kernel source; blocks.cpp runs the grid.
#pragma once

#include <cmath>
#include <cstring>
#include <functional>
#include <tuple>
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
extern Index threadIdx, blockIdx;

int __syncthreads_or(int predicate, int line = __builtin_LINE());
inline void __syncthreads(int line = __builtin_LINE()) { __syncthreads_or(0, line); }
int __shfl_xor_sync(unsigned mask, int value, int lane_mask, int line = __builtin_LINE());

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __fdividef(float a, float b) { return std::fabs(b) > 0x1p126f ? a * 0 : a / b; }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
#define __sinf sinf
#define __cosf cosf
template <typename Value>
Value __ldcs(const Value* address) {
    return *address;
}
inline float atomicAdd(float* address, float value) { return std::exchange(*address, *address + value); }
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
