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

# The rasterizer. Its CPU back end reads these too.
NEAR_PLANE = 0.2
FRUSTUM_MARGIN = 1.3  # the projection is linearized at most this far out, relative to the image border
DILATION = 0.3  # px², added to the 2D covariance
MIN_COMPENSATION = 2.5e-5  # the lower bound of the squared antialiasing factor on opacity
MAX_ALPHA, MIN_TRANSMITTANCE = 0.99, 1e-4
TILE_SIZE = 16  # a splat is clipped to the tiles that its 3σ square overlaps
ROW_BITS = 27  # of a sort key
MAX_KEY_COUNT = 2**31 - 2**16  # (Gaussian, tile) pairs in one view
COUNTER_STRIDE = 8  # one 32-byte sector per tile counter, to spread the atomics
SUM_COUNT, GENERAL_SUM_COUNT = 9, 11  # the columns of blending.cu's gradient sums
DEPTH_SUM, ABSOLUTE_SUM = 9, 10

NEIGHBOR_COUNT = 3
