// Emulates the driver API calls that the launcher makes, with two devices. The real cuda.h checks the signatures.
#include <cuda.h>

#include <deque>
#include <map>
#include <mutex>
#include <string>

#include "device.h"

struct CUctx_st {
    int device;
};

struct CUmod_st {
    CUcontext context;
    std::string ptx;
};

struct CUfunc_st {
    CUcontext context;
    Binder bind;
    unsigned max_threads;
};

// Tests write the first three fields and read the others.
extern "C" {
struct DriverControls {
    int order, runs_kernels = true, load_status;
    int launches, device;
    CUstream stream;
} controls;
}

namespace {

CUctx_st contexts[] = {{0}, {1}};
std::deque<CUmod_st> modules;
std::deque<CUfunc_st> functions;
thread_local std::vector<CUcontext> context_stack;
bool initialized;
const char* launch_error;
std::mutex launch_mutex;

std::map<std::string, Binder>& get_kernels() {
    static std::map<std::string, Binder> kernels_by_name;
    return kernels_by_name;
}

bool is_current(CUcontext context) { return !context_stack.empty() && context_stack.back() == context; }

}  // namespace

bool add_kernel(const char* name, Binder binder) { return get_kernels().emplace(name, binder).second; }

CUresult cuInit(unsigned flags) {
    initialized = !flags;
    return initialized ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult status, const char** text) {
    static const std::map<CUresult, const char*> messages = {
        {CUDA_ERROR_INVALID_VALUE, "invalid argument"},
        {CUDA_ERROR_OUT_OF_MEMORY, "out of memory"},
        {CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"},
        {CUDA_ERROR_INVALID_CONTEXT, "invalid device context"},
        {CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "the provided PTX was compiled with an unsupported toolchain."},
        {CUDA_ERROR_NOT_FOUND, "named symbol not found"},
    };
    *text = status == CUDA_ERROR_LAUNCH_FAILED ? launch_error : messages.count(status) ? messages.at(status) : nullptr;
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    if (!initialized) return CUDA_ERROR_NOT_INITIALIZED;
    *device = ordinal;
    return ordinal == 0 || ordinal == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    *context = &contexts[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    if (context != &contexts[0] && context != &contexts[1]) return CUDA_ERROR_INVALID_CONTEXT;
    context_stack.push_back(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    *context = context_stack.back();
    context_stack.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = context_stack.empty() ? nullptr : context_stack.back();
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    *module = &modules.emplace_back(CUmod_st{context_stack.back(), static_cast<const char*>(image)});
    return CUresult(controls.load_status);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    if (!is_current(module->context)) return CUDA_ERROR_INVALID_CONTEXT;
    const std::string &ptx = module->ptx, bounds = ".maxntid ";
    const size_t entry = ptx.find(".entry " + std::string(name) + "(");
    if (entry == ptx.npos || !get_kernels().count(name)) return CUDA_ERROR_NOT_FOUND;
    const unsigned max_threads = std::stoi(ptx.substr(ptx.find(bounds, entry) + bounds.size(), 4));
    *function = &functions.emplace_back(CUfunc_st{module->context, get_kernels().at(name), max_threads});
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(
    CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
    unsigned block_z, unsigned shared_bytes, CUstream stream, void** parameters, void** extra
) {
    if (!is_current(function->context)) return CUDA_ERROR_INVALID_CONTEXT;
    const bool is_grid_valid = grid_x >= 1 && grid_x < 1u << 31 && grid_y >= 1 && grid_y <= 65535 && grid_z == 1;
    const bool is_block_valid = block_x >= 1 && block_x <= function->max_threads && block_y == 1 && block_z == 1;
    if (!is_grid_valid || !is_block_valid || shared_bytes || parameters || !extra) return CUDA_ERROR_INVALID_VALUE;
    const char* bytes = nullptr;
    size_t size = 0;
    for (; extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER)
            bytes = static_cast<const char*>(extra[1]);
        else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE)
            size = *static_cast<size_t*>(extra[1]);
        else
            return CUDA_ERROR_INVALID_VALUE;
    }
    const std::function<void()> kernel = bytes ? function->bind(bytes, size) : nullptr;
    if (!kernel) return CUDA_ERROR_INVALID_VALUE;

    const std::lock_guard<std::mutex> lock(launch_mutex);
    controls.launches++, controls.device = function->context->device, controls.stream = stream;
    if (controls.runs_kernels) launch_error = run_grid(kernel, {grid_x, grid_y, 1}, block_x, Order(controls.order));
    return controls.runs_kernels && launch_error ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}
