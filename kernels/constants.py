"""Constants shared by Python and the CUDA sources, where each is a macro. Rebuild the PTX after a change."""

MIN_SIGMA = 0.05  # below this a neighbor's weight underflows and the derivative is 0/0
MIN_LOG_WEIGHT = -40.0  # keeps the product of two blur weights above 0, and out of the slow denormal range
BLUR_TILE_X, BLUR_TILE_Y = 32, 8
SCATTER_TILE = 8

WINDOW_RADIUS = 5
WINDOW_SIGMA = 1.5
SSIM_C1 = 0.01**2
SSIM_C2 = 0.03**2
SSIM_TILE_X, SSIM_TILE_Y = 128 - 2 * WINDOW_RADIUS, 8

GATE_OPACITY = 0.005  # 3DGS-MCMC's noise fades out around this opacity
GATE_STEEPNESS = 100.0

ELEMENTWISE_BLOCK_SIZE = 256  # threads per block of the elementwise kernels
ADAM_ITEMS = 4  # elements per thread of the Adam kernel
