"""Baseline CUDA blur as SharpGS describes it: one thread per pixel and a separate backward pass. Needs CuPy."""

import torch

SOURCE = r"""
template <bool BACKWARD>
__global__ void blur(const float* image, const float* sigmas, float* blurred, const float* grad_output,
                     float* grad_sigma, int height, int width) {
    const int x = blockIdx.x * 16 + threadIdx.x, y = blockIdx.y * 16 + threadIdx.y;
    if (x >= width || y >= height) return;
    const int pixel = y * width + x, plane = height * width;
    const float sigma = fmaxf(sigmas[pixel], 0.05f), falloff = -0.5f / (sigma * sigma);
    const int radius = ceilf(3 * sigma);
    float total = 0, moment = 0, sums[3] = {0, 0, 0};
    for (int v = max(0, y - radius); v <= min(height - 1, y + radius); v++)
        for (int u = max(0, x - radius); u <= min(width - 1, x + radius); u++) {
            const float squared = (u - x) * (u - x) + (v - y) * (v - y), weight = __expf(squared * falloff);
            total += weight;
            if (BACKWARD) moment += weight * squared;
            for (int c = 0; c < 3; c++)
                sums[c] += (BACKWARD ? weight * squared : weight) * __ldg(image + c * plane + v * width + u);
        }
    float gradient = 0;
    for (int c = 0; c < 3; c++)
        if (BACKWARD) gradient += grad_output[c * plane + pixel] * (sums[c] - blurred[c * plane + pixel] * moment);
        else blurred[c * plane + pixel] = sums[c] / total;
    if (BACKWARD) grad_sigma[pixel] = gradient / (total * sigma * sigma * sigma);
}
"""


def compile_direct_blur():
    """Returns a function that maps (image, sigma, grad_output) to (blurred, grad_sigma)."""
    import cupy

    names = "blur<false>", "blur<true>"
    module = cupy.RawModule(code=SOURCE, name_expressions=names)
    kernels = [module.get_function(name) for name in names]

    def run_blur(image, sigma, grad_output):
        height, width = sigma.shape
        blurred, grad_sigma = torch.empty_like(image), torch.empty_like(sigma)
        pointers = [tensor.data_ptr() for tensor in (image, sigma, blurred, grad_output, grad_sigma)]
        for kernel in kernels:
            kernel((-(-width // 16), -(-height // 16)), (16, 16), (*pointers, cupy.int32(height), cupy.int32(width)))
        return blurred, grad_sigma

    return run_blur
