// Runs a grid on the CPU, with one fiber per CUDA thread.
//
// Each thread runs until it blocks, and each warp runs until all its threads reach a barrier. This is the maximum
// divergence that a GPU allows, so a missing barrier causes a stale read under at least one thread order.
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "device.h"

#define NOT_INSTRUMENTED __attribute__((noinline, no_sanitize("address")))

Index threadIdx, blockIdx, gridDim;
extern char __start_shared_memory[] __attribute__((weak)), __stop_shared_memory[] __attribute__((weak));

namespace {

constexpr unsigned WARP_SIZE = 32, MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 1 << 15;

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };

struct Fiber {
    void* jump_buffer[5];
    const void* stack;
    size_t stack_bytes;
};

struct Thread : Fiber {
    State state;
    int line, sent, source_lane, received;
    unsigned mask;
};

Fiber scheduler;
std::vector<Thread> threads;
const std::function<void()>* kernel_body;
std::mt19937 rng;

// AddressSanitizer must be notified of every stack switch.
void start_stack_switch([[maybe_unused]] const Fiber& next) {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(nullptr, next.stack, next.stack_bytes);
#endif
}

void finish_stack_switch([[maybe_unused]] Fiber& previous) {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(nullptr, &previous.stack, &previous.stack_bytes);
#endif
}

// __builtin_longjmp must not be in the function that calls __builtin_setjmp.
NOT_INSTRUMENTED void resume_fiber(Fiber& fiber) { __builtin_longjmp(fiber.jump_buffer, 1); }

// Unlike swapcontext, this makes no system call unless it starts `to` from `entry`.
NOT_INSTRUMENTED void switch_fiber(Fiber& from, Fiber& to, const ucontext_t* entry = nullptr) {
    if (!__builtin_setjmp(from.jump_buffer)) {
        start_stack_switch(to);
        if (entry) setcontext(entry);
        resume_fiber(to);
    }
    finish_stack_switch(to);
}

int suspend_thread(State state, int line, int sent) {
    Thread& thread = threads[threadIdx.x];
    thread.state = state, thread.line = line, thread.sent = sent;
    switch_fiber(thread, scheduler);
    return thread.received;
}

void run_thread() {
    finish_stack_switch(scheduler);
    while (true) {
        suspend_thread(DONE, 0, 0);
        (*kernel_body)();
    }
}

void start_thread(unsigned index) {
    static char stacks[MAX_THREADS][STACK_BYTES];
    Thread& thread = threads[index];
    ucontext_t entry;
    thread.stack = stacks[index], thread.stack_bytes = STACK_BYTES;
    ASAN_UNPOISON_MEMORY_REGION(stacks[index], STACK_BYTES);
    getcontext(&entry);
    entry.uc_stack = {stacks[index], 0, STACK_BYTES};
    makecontext(&entry, run_thread, 0);
    threadIdx = {index, 0, 0};
    switch_fiber(scheduler, thread, &entry);
}

std::vector<unsigned> make_schedule(unsigned count, Order order) {
    std::vector<unsigned> indices(count);
    std::iota(indices.begin(), indices.end(), 0);
    if (order == BACKWARD) std::reverse(indices.begin(), indices.end());
    if (order == SHUFFLED) std::shuffle(indices.begin(), indices.end(), rng);
    return indices;
}

NOT_INSTRUMENTED void poison_shared_memory() {
    for (volatile char* byte = __start_shared_memory; byte < __stop_shared_memory; byte++) *byte = 0xff;
}

const char* run_warp(unsigned first_thread, Order order) {
    Thread* warp = &threads[first_thread];
    const unsigned count = std::min<size_t>(WARP_SIZE, threads.size() - first_thread);
    while (true) {
        for (unsigned lane : make_schedule(count, order)) {
            threadIdx = {first_thread + lane, 0, 0};
            if (warp[lane].state == READY) switch_fiber(scheduler, warp[lane]);
        }
        if (std::none_of(warp, warp + count, [](Thread& lane) { return lane.state == AT_SHUFFLE; })) return nullptr;
        const auto is_at_same_shuffle = [&](Thread& lane) {
            return lane.state == AT_SHUFFLE && lane.line == warp->line && !~lane.mask;
        };
        if (count < WARP_SIZE || !std::all_of(warp, warp + count, is_at_same_shuffle))
            return "divergent warp at a shuffle";
        unsigned ballot = 0;
        for (unsigned lane = 0; lane < count; lane++) ballot |= unsigned(warp[lane].sent != 0) << lane;
        for (unsigned lane = 0; lane < count; lane++) {
            warp[lane].received = warp[lane].source_lane == BALLOT ? ballot : warp[warp[lane].source_lane].sent;
            warp[lane].state = READY;
        }
    }
}

const char* run_block(Order order) {
    poison_shared_memory();
    for (unsigned index = 0; index < threads.size(); index++) {
        if (threads[index].state != DONE) start_thread(index);  // new, or abandoned by a failed launch
        threads[index].state = READY;
    }
    while (true) {
        for (unsigned warp : make_schedule((threads.size() + WARP_SIZE - 1) / WARP_SIZE, order))
            if (const char* error = run_warp(warp * WARP_SIZE, order)) return error;
        const auto is_divergent = [](Thread& thread) {
            return thread.state != threads[0].state || thread.line != threads[0].line;
        };
        if (std::any_of(threads.begin(), threads.end(), is_divergent)) return "divergent block at a barrier";
        if (threads[0].state == DONE) return nullptr;
        const bool any_true = std::any_of(threads.begin(), threads.end(), [](Thread& thread) { return thread.sent; });
        for (Thread& thread : threads) thread.received = any_true, thread.state = READY;
    }
}

}  // namespace

int __syncthreads_or(int predicate, int line) { return suspend_thread(AT_BARRIER, line, predicate); }

int exchange_bits(unsigned mask, int bits, int source_lane, int line) {
    threads[threadIdx.x].mask = mask, threads[threadIdx.x].source_lane = source_lane;
    return suspend_thread(AT_SHUFFLE, line, bits);
}

const char* run_grid(const std::function<void()>& kernel, Index grid, unsigned thread_count, Order order) {
    kernel_body = &kernel, gridDim = grid;
    threads.reserve(MAX_THREADS);  // suspended fibers hold references to the elements
    threads.resize(thread_count);
    for (unsigned block : make_schedule(grid.x * grid.y, order)) {
        blockIdx = {block % grid.x, block / grid.x, 0};
        if (const char* error = run_block(order)) return error;
    }
    return nullptr;
}
