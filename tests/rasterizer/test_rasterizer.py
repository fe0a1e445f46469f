"""Both back ends against a float64 reference. The CUDA kernels run on the GPU, or else on the emulated driver."""

import math

import cuda_standin
import pytest
import torch
import torch.nn.functional as F
from gs_addons.kernels.launcher import Launcher
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import compute_relative_error, pack_covariances, rasterize_dense
from raster_scenes import clone_as_leaves, create_gaussians, create_settings, move_settings

from gs_addons import AddonsError
from gs_addons.cpu import rasterizer as cpu_rasterizer
from gs_addons.rasterizer import GaussianRasterizationSettings, GaussianRasterizer
from gs_addons.rasterizer import inputs as raster_inputs
from gs_addons.rasterizer.function import find_raster_pass, rasterize_gaussians
from gs_addons.rasterizer.inputs import RasterOptions
from gs_addons.rasterizer.variants import VARIANTS

HAS_GPU = torch.cuda.is_available()
CUDA_BACK_END = "cuda" if HAS_GPU else "cuda-shuffled"
TOLERANCE = 3e-4
RAY_OFFSETS = torch.linspace(-1.5, 1.5, 37 * 45 * 2).view(2, 37, 45).permute(1, 2, 0)


@pytest.fixture(params=["numba", CUDA_BACK_END])
def device(request, monkeypatch):
    if request.param == "cuda-shuffled":
        monkeypatch.setenv("GS_ADDONS_BACKEND", "cuda")
        cuda_standin.use_driver(monkeypatch).order = cuda_standin.THREAD_ORDERS.index("shuffled")
    torch.use_deterministic_algorithms(True, warn_only=True)  # `empty` then returns NaN, which exposes unwritten values
    yield request.param if request.param == "cuda" else "cpu"
    torch.use_deterministic_algorithms(False)


def render_scene(device, camera, inputs, variant="DepthRasterizer"):
    leaves = clone_as_leaves(inputs, device=device)
    return (leaves, *VARIANTS[variant].render(move_settings(camera, device), leaves))


def assert_matches_reference(device, camera, inputs, has_depth_gradient=True, tolerance=TOLERANCE):
    actual, image, radii, depth = render_scene(device, camera, inputs)
    reference = clone_as_leaves(inputs, torch.float64)
    joined = {name: tensor for name, tensor in reference.items() if name != "dc"}
    if "dc" in inputs:
        joined["shs"] = torch.cat([reference["dc"], reference["shs"]], 1)
    expected_image, expected_radii, expected_depth, _ = rasterize_dense(camera, **joined)
    assert (image.cpu() - expected_image).norm() <= tolerance / 10 * expected_image.norm()
    assert (depth.cpu() - expected_depth).norm() <= tolerance / 10 * expected_depth.norm()
    assert torch.equal(radii.cpu(), expected_radii)
    grad_image, grad_depth = torch.randn(image.shape), torch.randn(depth.shape)
    for color, inverse_depth in ((image, depth), (expected_image, expected_depth)):
        loss = color.mul_(grad_image.to(color)).sum()  # trainers also mask the image in place
        (loss + (inverse_depth * grad_depth.to(color)).sum() if has_depth_gradient else loss).backward()
    for name in inputs:
        expected = reference[name].grad
        assert (actual[name].grad.cpu() - expected).norm() <= tolerance * expected.norm(), name


@pytest.mark.parametrize("has_depth_gradient", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sh_degree": 0, "scale_modifier": 0.7},
        {"sh_degree": 1, "width": 70, "height": 1},
        {"sh_degree": 2, "width": 3, "height": 66},
        {"antialiasing": True},
        {"kernel_size": 0.1, "subpixel_offset": RAY_OFFSETS},
    ],
    ids=["default", "no-sh", "wide", "tall", "antialiased", "mip"],
)
def test_outputs_and_gradients_match_reference(device, options, has_depth_gradient):
    assert_matches_reference(device, create_settings(**options), create_gaussians(), has_depth_gradient)


@settings(max_examples=12)
@given(
    seed=st.integers(0, 999),
    count=st.integers(1, 300),
    size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    stored_degree=st.integers(0, 3),
    colors=st.sampled_from(["joined", "separate", "precomputed"]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_input_layout_matches_reference(device, seed, count, size, stored_degree, colors, flags):
    torch.manual_seed(seed)
    has_covariances, is_antialiased, has_depth_gradient = flags
    camera = create_settings(*size, sh_degree=seed % (stored_degree + 1), antialiasing=is_antialiased)
    inputs = create_gaussians(count, 0.6)
    shs = inputs.pop("shs")[:, : (stored_degree + 1) ** 2]
    layouts = {"joined": {"shs": shs}, "separate": {"dc": shs[:, :1], "shs": shs[:, 1:]}}
    inputs.update(layouts.get(colors, {"colors_precomp": shs[:, 0]}))
    if has_covariances:
        inputs["cov3D_precomp"] = pack_covariances(inputs.pop("scales"), inputs.pop("rotations"))
    assert_matches_reference(device, camera, inputs, has_depth_gradient, 5 * TOLERANCE)


@pytest.mark.parametrize("is_antialiased", [False, True])
def test_thin_gaussians_match_reference(device, is_antialiased):
    inputs = create_gaussians(40, 0.4)
    inputs["scales"] = torch.tensor([30, 2e-3, 1e-3]) * (0.3 * torch.randn(40, 3)).exp()
    assert_matches_reference(device, create_settings(antialiasing=is_antialiased), inputs, tolerance=5e-3)


def test_tile_longer_than_shared_memory_matches_reference(device):
    inputs = create_gaussians(5000, 0.08)
    inputs.update(scales=inputs["scales"] / 10, opacities=0.03 * inputs["opacities"])
    inputs["means3D"][1::50] = inputs["means3D"][::50]  # clones have equal depths
    assert_matches_reference(device, create_settings(15, 9), inputs, tolerance=3e-3)


def test_raw_inputs_match_torch_activations(device):
    camera, inputs = move_settings(create_settings(), device), create_gaussians()
    inputs.update(scales=inputs["scales"].log(), rotations=3 * torch.randn(150, 4), opacities=3 * torch.randn(150, 1))
    actual, reference = (clone_as_leaves(inputs, device=device) for _ in range(2))
    activations = {"scales": torch.exp, "rotations": F.normalize, "opacities": torch.sigmoid}
    activated = {name: activations.get(name, torch.clone)(tensor) for name, tensor in reference.items()}
    image = rasterize_gaussians(camera, RasterOptions(is_raw=True), **actual).image
    expected = GaussianRasterizer(camera)(**activated)[0]
    (image.square().sum() + expected.square().sum()).backward()
    assert compute_relative_error(image, expected) < 1e-5
    assert all(compute_relative_error(actual[name].grad, reference[name].grad) < TOLERANCE for name in inputs)


def test_mip_third_gradient_column_is_summed_absolute_gradient(device):
    camera, inputs, grad_image = create_settings(kernel_size=0.1), create_gaussians(60), torch.randn(3, 37, 45)
    pixel_offsets = torch.zeros(60, 37, 45, 2, dtype=torch.float64, requires_grad=True)
    actual, image, _ = render_scene(device, camera, inputs, "MipRasterizer")
    expected = rasterize_dense(camera, **clone_as_leaves(inputs, torch.float64), pixel_offsets=pixel_offsets)[0]
    torch.autograd.backward([image, expected], [grad_image.to(image), grad_image.double()])
    assert compute_relative_error(actual["means2D"].grad[:, 2], pixel_offsets.grad.abs().sum((1, 2, 3))) < TOLERANCE


def test_pixel_gs_and_mcmc_outputs_match_reference(device):
    camera, inputs = create_settings(depth_threshold=3.0), create_gaussians()
    actual, image, _, pixel_counts = render_scene(device, camera, inputs, "PixelRasterizer")
    reference = clone_as_leaves(inputs, torch.float64)
    expected_image, _, _, expected_counts = rasterize_dense(camera, **reference)
    assert (pixel_counts[:, 0].cpu() - expected_counts).abs().sum() <= 1  # an alpha may round across the threshold
    assert torch.equal(render_scene(device, camera, inputs, "McmcRasterizer")[3].cpu(), (expected_counts > 0).int())
    (image.square().sum().cpu() + expected_image.square().sum()).backward()
    depths = inputs["means3D"] @ camera.viewmatrix[:3, 2:3] + camera.viewmatrix[3, 2]
    expected_gradient = reference["means2D"].grad * (depths / 3).square().clamp(max=1)
    assert compute_relative_error(actual["means2D"].grad, expected_gradient) < TOLERANCE


@pytest.mark.parametrize("options", [{}, {"kernel_size": 0.1, "subpixel_offset": RAY_OFFSETS}], ids=["default", "mip"])
def test_pass_blends_and_sums_with_weights_of_render(device, options):
    camera, inputs, maps = create_settings(**options), create_gaussians(), torch.randn(3, 37, 45)
    image = render_scene(device, camera, inputs)[1].clamp(0, 1)
    image.sum().backward()
    raster_pass = find_raster_pass(image, 150)
    reference = clone_as_leaves({**inputs, "colors_precomp": torch.randn(150, 3)}, torch.float64)
    camera.bg = torch.zeros(3)
    expected, values = rasterize_dense(camera, **reference)[0], reference["colors_precomp"]
    expected.backward(maps.double())
    assert compute_relative_error(raster_pass.blend_values(values.detach().to(image)), expected) < TOLERANCE
    assert compute_relative_error(raster_pass.sum_pixels(maps.to(image)), values.grad) < TOLERANCE
    other_image = render_scene(device, camera, inputs)[1]
    assert [find_raster_pass(*pair) for pair in ((image, 149), (image[:, 1:], 150), (image + other_image, 150))] == [
        None
    ] * 3


def test_gradient_of_one_input_is_repeatable(device):
    camera, inputs = create_settings(), create_gaussians()
    leaves, image = render_scene(device, camera, inputs)[:2]
    image.sum().backward()
    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    opacities = inputs["opacities"].requires_grad_()
    loss = GaussianRasterizer(move_settings(camera, device))(**{**inputs, "means2D": None})[0].sum()
    for _ in range(2):
        (gradient,) = torch.autograd.grad(loss, opacities, retain_graph=True)
        assert compute_relative_error(gradient, leaves["opacities"].grad) < 1e-5


@pytest.mark.parametrize("count", [0, 3])
def test_empty_view_renders_background(device, count):
    camera, inputs = create_settings(), create_gaussians(count)
    inputs["means3D"] -= 100
    leaves, image, radii, _ = render_scene(device, camera, inputs)
    image.sum().backward()
    assert torch.equal(image.cpu(), camera.bg[:, None, None].expand_as(image))
    assert not radii.any() and not any(leaf.grad.any() for leaf in leaves.values())


@pytest.mark.parametrize("name", ["means3D", "scales", "rotations", "opacities", "shs", "cov3D_precomp"])
def test_non_finite_gaussian_does_not_affect_others(device, name):
    camera, inputs = create_settings(), create_gaussians(spread=0.5)
    if name == "cov3D_precomp":
        inputs[name] = pack_covariances(inputs.pop("scales"), inputs.pop("rotations"))
    values = [math.nan, math.inf, -math.inf, *[1e30, -1e30, -1] * (name not in ("shs", "opacities"))]
    for row, value in enumerate(values):
        inputs[name][2 * row], inputs[name][2 * row + 1, 0] = value, value
    leaves, image, _, _ = render_scene(device, camera, inputs)
    image.sum().backward()
    assert image.isfinite().all() and all(leaf.grad[12:].isfinite().all() for leaf in leaves.values())


@pytest.mark.parametrize(
    ("camera_options", "overrides", "message"),
    [
        ({"image_width": 16_385}, {}, "each side must be from 1 to 16,384"),
        ({"image_height": 0}, {}, "each side must be from 1"),
        ({"sh_degree": 4}, {"shs": torch.zeros(150, 25, 3)}, "the limit is 3"),
        ({}, {"shs": torch.zeros(150, 4, 3)}, "sh_degree=3 from 4 coefficients"),
        ({}, {"shs": torch.zeros(150, 3, 16)}, r"shs must have shape \[N,K,3\]"),
        ({}, {"opacities": torch.zeros(149, 1)}, "opacities must have 150 elements"),
        ({}, {"colors_precomp": torch.zeros(150, 3)}, "exactly one of shs and colors_precomp"),
        ({}, {"rotations": None}, "either scales and rotations"),
        ({"bg": torch.zeros(3, device="meta")}, {}, "bg must have 3 elements on cpu"),
        ({}, {"means3D": torch.zeros(3).expand(raster_inputs.MAX_ROW_COUNT + 1, 3)}, "the limit is 134,217,728"),
    ],
)
def test_invalid_input_names_its_cause(camera_options, overrides, message):
    with pytest.raises(AddonsError, match=message):
        GaussianRasterizer(create_settings(**camera_options))(**{**create_gaussians(), **overrides})


@pytest.mark.parametrize("device", [CUDA_BACK_END], indirect=True)
@pytest.mark.parametrize(("tile_count", "expected"), [(15, 15 * 2**27), (16, -1), (33, -1), (2000, -1)])
def test_scan_reports_key_count_overflow(device, tile_count, expected):
    counters = torch.full((tile_count, 8), 2**27, dtype=torch.int32, device=device)
    segments, key_count = counters.new_empty(tile_count, 4), counters.new_empty(1)
    Launcher(counters.device).launch_blocks("binning", "scan_tiles", (1, 1), counters, segments, key_count, tile_count)
    assert key_count.item() == expected


@pytest.mark.parametrize("device", [CUDA_BACK_END], indirect=True)
def test_sort_handles_every_segment_length(device):
    lengths = torch.tensor([*range(35), 255, 1024, 2049, 4096, 4097, 8192, 9001, 33000])
    ends = lengths.cumsum(0)
    segments = torch.stack([0 * ends, ends - lengths, ends, 0 * ends], 1).int().to(device)
    keys = torch.randint(2**62, (int(ends[-1]),), device=device)
    expected = torch.cat([part.sort().values for part in keys.split(lengths.tolist())])
    Launcher(keys.device).launch_blocks("binning", "sort_tiles", (len(segments), 1), segments, keys)
    assert torch.equal(keys, expected)


def test_cpu_results_do_not_depend_on_thread_count():
    camera, inputs, gradients = create_settings(150, 100), create_gaussians(500), []
    previous_thread_count = torch.get_num_threads()
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        leaves, image, _, _ = render_scene("cpu", camera, inputs)
        image.square().sum().backward()
        gradients.append(leaves["means3D"].grad)
    torch.set_num_threads(previous_thread_count)
    assert torch.equal(*gradients)


def test_both_import_paths_give_same_image():
    fields, inputs = vars(create_settings()), create_gaussians()
    image, _ = cpu_rasterizer.GaussianRasterizer(cpu_rasterizer.GaussianRasterizationSettings(**fields))(**inputs)
    assert torch.equal(GaussianRasterizer(GaussianRasterizationSettings(**fields))(**inputs)[0], image)
