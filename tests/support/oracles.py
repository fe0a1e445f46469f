"""Slow float64 reference implementations of the operations, differentiated by autograd."""

import math

import torch
import torch.nn.functional as F


def compute_relative_error(actual, reference):
    return float((actual.detach().cpu().double() - reference.detach().cpu()).norm() / reference.detach().cpu().norm())


def compute_reference_blur(image, sigma, mask=None):
    _, height, width = image.shape
    ys, xs = torch.arange(height, device=image.device), torch.arange(width, device=image.device)
    validity = torch.ones_like(sigma) if mask is None else mask.double()
    active = (sigma >= 0.05) & (validity > 0)
    safe_sigma = torch.where(active, sigma, torch.ones_like(sigma))
    rows = []
    for y in range(height):
        row_sigma = safe_sigma[y][:, None, None]
        dy, dx = (ys - y)[None, :, None], (xs[None, :] - xs[:, None])[:, None, :]
        radius = (3 * row_sigma.detach()).ceil()
        weights = (-(dx**2 + dy**2) / (2 * row_sigma**2)).exp() * (dx.abs() <= radius) * (dy.abs() <= radius) * validity
        rows.append(torch.einsum("pyx,cyx->cp", weights, image) / weights.sum((1, 2)).clamp(min=1e-100))
    return torch.where(active, torch.stack(rows, dim=1), image)


def compute_reference_photometric_error(a, b):
    offsets = torch.arange(-5, 6, dtype=a.dtype, device=a.device)
    window = (-(offsets[:, None] ** 2 + offsets**2) / 4.5).exp()

    def compute_local_mean(values):
        return F.conv2d(values[:, None], (window / window.sum())[None, None], padding=5)[:, 0]

    mean_a, mean_b = compute_local_mean(a), compute_local_mean(b)
    variances, covariance = (
        compute_local_mean(a * a) - mean_a**2 + compute_local_mean(b * b) - mean_b**2,
        compute_local_mean(a * b) - mean_a * mean_b,
    )
    ssim = (
        (2 * mean_a * mean_b + 1e-4) * (2 * covariance + 9e-4) / ((mean_a**2 + mean_b**2 + 1e-4) * (variances + 9e-4))
    )
    return (0.8 * (a - b).abs() + 0.2 * (1 - ssim)).mean(0)


def compute_reference_rotations(quaternions):
    w, x, y, z = quaternions.unbind(1)
    zero = torch.zeros_like(w)
    cross = torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], 1).view(-1, 3, 3)
    return torch.eye(3).to(cross) + 2 * w[:, None, None] * cross + 2 * cross @ cross


def pack_covariances(scales, rotations):
    axes = compute_reference_rotations(rotations) * scales[:, None]
    return (axes @ axes.transpose(1, 2))[:, [0, 0, 0, 1, 1, 2], [0, 1, 2, 1, 2, 2]]


def evaluate_sh_colors(coefficients, directions, degree):
    """Evaluate SH with the associated Legendre recurrence, including the Condon-Shortley phase."""
    x, y, z = directions.unbind(1)
    cosine, sine, diagonal, basis = torch.ones_like(x), torch.zeros_like(x), 1.0, {}
    for m in range(degree + 1):
        previous, legendre = 0.0, diagonal
        for n in range(m, degree + 1):
            scale = math.sqrt(
                (2 * n + 1) / (4 * math.pi) * math.factorial(n - m) / math.factorial(n + m) * (2 if m else 1)
            )
            basis[n * n + n - m], basis[n * n + n + m] = scale * legendre * sine, scale * legendre * cosine
            previous, legendre = legendre, ((2 * n + 1) * z * legendre - (n + m) * previous) / (n + 1 - m)
        cosine, sine, diagonal = cosine * x - sine * y, sine * x + cosine * y, -(2 * m + 1) * diagonal
    return (0.5 + sum(term[:, None] * coefficients[:, index] for index, term in basis.items())).clamp(min=0)


def rasterize_dense(
    settings, means3D, means2D, opacities, shs=None, colors_precomp=None, scales=None, rotations=None,
    cov3D_precomp=None, pixel_offsets=0,
):  # fmt: skip
    """Evaluate every Gaussian at every pixel. Return the image, radii, inverse depth and per-Gaussian pixel counts.

    `pixel_offsets` [N,H,W,2] is added to the centers in NDC; its gradient is the per-pixel screen-space gradient.
    """
    height, width = settings.image_height, settings.image_width
    size, tangents = means3D.new_tensor([width, height]), means3D.new_tensor([settings.tanfovx, settings.tanfovy])
    view, points = settings.viewmatrix.to(means3D), F.pad(means3D, (0, 1), value=1.0)
    camera, clip = points @ view, points @ settings.projmatrix.to(means3D)
    depth = camera[:, 2:3].clamp(min=0.1)
    tangent_coordinates = torch.maximum(torch.minimum(camera[:, :2] / depth, 1.3 * tangents), -1.3 * tangents)
    identity = torch.eye(2).to(tangent_coordinates).expand(len(tangent_coordinates), 2, 2)
    jacobian = torch.cat([identity, -tangent_coordinates[:, :, None]], 2) * (size / (2 * tangents * depth))[:, :, None]
    if cov3D_precomp is None:
        cov3D_precomp = pack_covariances(scales * settings.scale_modifier, rotations)
    jacobian = jacobian @ view[:3, :3].T
    covariance_3d = cov3D_precomp[:, [0, 1, 2, 1, 3, 4, 2, 4, 5]].view(-1, 3, 3)
    unfiltered_covariance = jacobian @ covariance_3d @ jacobian.transpose(1, 2)
    covariance = unfiltered_covariance + getattr(settings, "kernel_size", 0.3) * identity
    opacity = opacities.view(-1)
    if getattr(settings, "antialiasing", False) or hasattr(settings, "kernel_size"):
        min_ratio = 1e-6 if hasattr(settings, "kernel_size") else 2.5e-5
        opacity = opacity * (unfiltered_covariance.det() / covariance.det()).clamp(min=min_ratio).sqrt()

    centers = ((clip[:, :2] / (clip[:, 3:].clamp(min=0.1) + 1e-7) + means2D[:, :2] + 1) * size - 1) / 2
    half_trace = (covariance[:, 0, 0] + covariance[:, 1, 1]).detach() / 2
    radii = (3 * (half_trace + (half_trace**2 - covariance.detach().det()).clamp(min=0.1).sqrt()).sqrt()).ceil()
    pixels = torch.stack([torch.arange(width).expand(height, -1), torch.arange(height)[:, None].expand(-1, width)], 2)
    pixels = pixels.to(means3D)
    tile_start, tile_end = (
        ((centers + edge[:, None]) / 16).floor()[:, None, None] * 16 for edge in (-radii, radii + 15)
    )
    in_tiles = ((pixels >= tile_start) & (pixels < tile_end)).all(3) & (camera[:, 2] > 0.2)[:, None, None]
    radii = (radii * in_tiles.flatten(1).any(1)).int()

    rays = pixels + getattr(settings, "subpixel_offset", pixels.new_zeros(2))
    dx, dy = (centers[:, None, None] + pixel_offsets * size / 2 - rays).unbind(3)
    conic = covariance.inverse()[..., None, None]
    power = -0.5 * (conic[:, 0, 0] * dx * dx + conic[:, 1, 1] * dy * dy) - conic[:, 0, 1] * dx * dy
    alpha = opacity[:, None, None] * power.clamp(min=-30).exp()
    alpha = (alpha - (alpha - 0.99).clamp(min=0).detach()) * (in_tiles & (alpha >= 1 / 255))
    order = depth[:, 0].sort(stable=True).indices
    alpha = alpha[order]
    alpha = alpha * ((1 - alpha).cumprod(0) >= 1e-4)
    transmittance = torch.cat([torch.ones_like(alpha[:1]), (1 - alpha).cumprod(0)])
    weights = (alpha * transmittance[:-1])[order.argsort()]

    if colors_precomp is None:
        colors_precomp = evaluate_sh_colors(shs, F.normalize(means3D - settings.campos), settings.sh_degree)
    image = torch.einsum("nyx,nc->cyx", weights, colors_precomp) + transmittance[-1] * settings.bg[:, None, None]
    return image, radii, torch.einsum("nyx,nc->cyx", weights, 1 / depth), (weights > 0).sum((1, 2))
