"""The emulated rasterizers reject inputs that the CUDA rasterizers crash on or misread."""

import pytest
import torch

pytest.importorskip("numba")

from raster_scenes import clone_as_leaves, create_gaussians, create_settings

from gs_addons import AddonsError
from gs_addons.cuda_emulation.contracts import SparseGaussianAdam, build_variant_members
from gs_addons.rasterizer.variants import ACCELERATED


def render_variant(variant, settings=(), **overrides):
    members, inputs = build_variant_members(variant), {**clone_as_leaves(create_gaussians()), **overrides}
    variant_settings = {} if variant == "GaussianRasterizer" else {"antialiasing": False}
    raster_settings = members["GaussianRasterizationSettings"](
        **vars(create_settings(**variant_settings, **dict(settings)))
    )
    return members["GaussianRasterizer"](raster_settings)(**inputs)


def create_sh_inputs(count=15):
    return {"dc": torch.rand(150, 1, 3, requires_grad=True), "shs": torch.rand(150, count, 3, requires_grad=True)}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"scales": torch.ones(150, 3).double()}, "scales in float32"),
        ({"settings": {"bg": torch.zeros(3).half()}}, "bg in float32"),
        ({"colors_precomp": torch.ones(150, 3)}, "one of shs and colors_precomp"),
        ({"shs": None}, "one of shs and colors_precomp"),
        ({"cov3D_precomp": torch.ones(150, 6)}, "either scales and rotations"),
        ({"rotations": None}, "either scales and rotations"),
        ({"opacities": torch.ones(150, requires_grad=True)}, r"shape \[N,1\]"),
        ({"scales": torch.ones(150, 1).expand(150, 3)}, "contiguous scales"),
        ({"rotations": torch.ones(4, 150).T}, "contiguous rotations"),
        (create_sh_inputs(), "does not accept dc"),
    ],
)
@pytest.mark.parametrize("variant", ["GaussianRasterizer", "DepthRasterizer"])
def test_variant_rejects_invalid_inputs(variant, overrides, message):
    with pytest.raises(AddonsError, match=message):
        render_variant(variant, **overrides)


def test_backward_requirements_are_not_checked_without_grad():
    with torch.no_grad():
        assert render_variant("DepthRasterizer", opacities=torch.ones(150), scales=torch.ones(3, 150).T / 9)[0].any()


def test_variants_have_fixed_settings_and_only_accelerated_has_sparse_adam():
    with pytest.raises(TypeError, match="antialiasing"):
        render_variant("GaussianRasterizer", {"antialiasing": False})
    with pytest.raises(TypeError, match="antialiasing"):
        build_variant_members("DepthRasterizer")["GaussianRasterizationSettings"](**vars(create_settings()))
    assert ["SparseGaussianAdam" in build_variant_members(name) for name in ("DepthRasterizer", ACCELERATED)] == [
        False,
        True,
    ]


def test_depth_variant_requires_contiguous_inverse_depth_gradient():
    render_variant("DepthRasterizer")[2].square().sum().backward()
    with pytest.raises(AddonsError, match="inverse depth"):
        render_variant("DepthRasterizer")[2].sum().backward()


def test_accelerated_variant_requires_dc_and_shs_storage():
    with pytest.raises(AddonsError, match="null pointer"):
        render_variant(ACCELERATED)
    with pytest.raises(AddonsError, match="no gradient"):
        render_variant(ACCELERATED, {"sh_degree": 0}, **create_sh_inputs(0))
    inputs = create_sh_inputs()
    render_variant(ACCELERATED, {"sh_degree": 0}, dc=inputs["dc"], shs=inputs["shs"][:, :0])[0].sum().backward()
    assert inputs["dc"].grad.any()


def test_accelerated_variant_requires_visible_gaussians():
    with pytest.raises(AddonsError, match="illegal access"):
        render_variant(ACCELERATED, **create_sh_inputs(), opacities=torch.full((150, 1), 0.003))
    image = render_variant(ACCELERATED, **create_sh_inputs(), means3D=torch.full((150, 3), -100.0))[0]
    with pytest.raises(AddonsError, match="no Gaussian is visible"):
        image.sum().backward()


@pytest.mark.parametrize(
    ("values", "visible", "message"),
    [
        (torch.ones(4, 3), torch.arange(4), "bool mask"),
        (torch.ones(4, 3), torch.ones(5, dtype=torch.bool), "bool mask of 4 rows"),
        (torch.ones(3, 4).T, torch.ones(4, dtype=torch.bool), "contiguous"),
    ],
)
def test_sparse_adam_rejects_invalid_inputs(values, visible, message):
    parameter = torch.nn.Parameter(values)
    parameter.grad = torch.ones_like(parameter)
    with pytest.raises(AddonsError, match=message):
        SparseGaussianAdam([parameter], lr=0.1, eps=1e-15).step(visible, len(visible))


def test_sparse_adam_skips_non_contiguous_initial_positions(caplog):
    positions = torch.nn.Parameter(torch.ones(3, 4).T)
    positions.grad = torch.ones_like(positions)
    SparseGaussianAdam([{"name": "xyz", "params": [positions]}], lr=0.1, eps=1e-15).step(torch.ones(4).bool(), 4)
    assert (positions == 1).all() and "until the first densification" in caplog.text


def render_gsplat(**overrides):
    pytest.importorskip("gsplat")
    from gs_addons.cuda_emulation.gsplat import rasterization

    inputs = {
        "means": torch.tensor([[0.0, 0, 2], [0.1, 0, 2]]),
        "quats": torch.ones(2, 4),
        "scales": torch.ones(2, 3) / 9,
    }
    inputs.update(opacities=torch.tensor([0.5, 0.003]), colors=torch.ones(2, 4, 3), sh_degree=1, packed=False)
    inputs.update(
        viewmats=torch.eye(4)[None], Ks=torch.tensor([[[8.0, 0, 4], [0, 8, 4], [0, 0, 1]]]), width=8, height=8
    )
    return rasterization(**{**inputs, **overrides})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"means": torch.ones(2, 3).double()}, "float32"),
        ({"opacities": torch.ones(2, 1)}, r"opacities of shape \[2\]"),
        ({"scales": torch.ones(2, 2)}, r"scales of shape \[2, 3\]"),
        ({"sh_degree": 2}, r"colors of shape \[2, 9, 3\]"),
        ({"backgrounds": torch.ones(3)}, "backgrounds of shape"),
        ({"sparse_grad": True}, "requires packed"),
        ({"absgrad": True, "distributed": True}, "does not support absgrad"),
        ({"colors": torch.ones(1, 2, 3), "sh_degree": None, "distributed": True}, "per-camera colors"),
        ({"means": -torch.ones(2, 3), "packed": True, "distributed": True}, "no visible Gaussians"),
    ],
)
def test_gsplat_rejects_invalid_inputs(overrides, message):
    with pytest.raises(AddonsError, match=message):
        render_gsplat(**overrides)


def test_gsplat_1_5_culls_low_opacity_and_rejects_packed_backgrounds():
    pytest.importorskip("gsplat", "1.5")
    assert render_gsplat()[2]["radii"][0].bool().all(1).tolist() == [True, False]
    with pytest.raises(AddonsError, match="rejects backgrounds if packed"):
        render_gsplat(packed=True, backgrounds=torch.ones(1, 3))


def test_accelerated_backward_pass_skips_tiles_whose_first_warp_is_empty():
    gradients = {}
    for variant in ("DepthRasterizer", ACCELERATED):
        torch.manual_seed(0)
        colors = torch.rand(150, 3, requires_grad=True)
        opacities = (torch.arange(150) % 10 == 0).float()[:, None]
        inputs = {"shs": None, "colors_precomp": colors, "scales": torch.full((150, 3), 0.01), "opacities": opacities}
        render_variant(variant, **inputs)[0].sum().backward()
        gradients[variant] = colors.grad.sum()
    assert 0 < gradients[ACCELERATED] < 0.95 * gradients["DepthRasterizer"]
