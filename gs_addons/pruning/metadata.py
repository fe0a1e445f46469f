"""Reads the metadata that a trainer stores with its model: the scene path and the training settings."""

from __future__ import annotations

import ast
import json
import math
import re
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

import torch

from ..common.errors import AddonsError, require
from ..datasets.images import CameraInfo, compute_3dgs_size
from ..datasets.lenses import Pinhole
from ..model_io.sog_reader import SOG_METADATA_FILENAME
from ..trainer.job import MODEL_FILENAME, read_metrics

_MAX_PSNR_ROUNDING = 1e-3  # in dB


class TrainingMetadata(NamedTuple):
    scene: Optional[Path] = None
    is_demo: bool = False
    image_directory: Optional[str] = None  # relative to `scene`
    max_side: Optional[int] = None
    resolution: float = -1  # 3DGS's -r
    background: Optional[str] = None
    has_test_split: Optional[bool] = None  # every eighth image was excluded from training
    cameras_path: Optional[Path] = None
    digest: Optional[str] = None  # scene digest at training time
    psnr: Optional[float] = None  # of the trained model, on the test views of the scene with `digest`
    gaussian_count: Optional[int] = None  # of that model
    is_antialiased: Optional[bool] = None  # None means that it is detected from the images
    kernel_size: Optional[float] = None  # Mip-Splatting's option
    is_3dgs: bool = False
    holds_out_right_half: bool = False  # of the test views, as with 3DGS's --train_test_exp
    exposure_path: Optional[Path] = None
    dataparser_path: Optional[Path] = None  # nerfstudio's dataparser_transforms.json

    def describes_model(self, count: int, psnr: Optional[float]) -> bool:
        """Whether a model with these values is the trained one. An edit changes at least one of them."""
        return count == self.gaussian_count and abs((psnr or 0) - (self.psnr or math.inf)) < _MAX_PSNR_ROUNDING

    def get_max_side(self, width: float, height: float) -> int:
        """Return the longer side of the training images, given the size of a source image."""
        return self.max_side or max(compute_3dgs_size(width, height, self.resolution))


def find_model(path: Path) -> Path:
    """Return `path` if it is a file, or the latest model in the training output directory `path`."""
    if not path.is_dir():
        require(path.is_file(), f"{path} does not exist; pass a model file or a training output directory")
        return path
    if (path / SOG_METADATA_FILENAME).is_file() and not (path / MODEL_FILENAME).is_file():
        return path / SOG_METADATA_FILENAME
    paths = [*path.glob(f"point_cloud/iteration_*/{MODEL_FILENAME}"), *path.glob(f"iteration_*/{MODEL_FILENAME}")]
    latest = max(paths, key=_rank_iteration, default=path / MODEL_FILENAME)
    require(latest.is_file(), f"no {MODEL_FILENAME} in {path} or its point_cloud/iteration_N; pass the model file")
    return latest


def _rank_iteration(model: Path) -> Tuple[int, bool, str]:
    """A copy such as `iteration_7000 (2)` ranks directly below its original."""
    digits, suffix = re.findall(r"iteration_(\d*)(.*)", model.parent.name, re.IGNORECASE)[0]
    return int(digits or 0), not suffix, suffix


def read_training_metadata(model: Path) -> TrainingMetadata:
    model = model.absolute()
    metrics = read_metrics(model.parent)
    if metrics is not None and model.name.startswith(Path(MODEL_FILENAME).stem):
        settings, directory = metrics["settings"], metrics.get("scene_folder")
        is_demo = directory is None and settings["scene"] == "demo"
        scene, max_side, digest = directory and Path(directory), settings["max_side"], settings.get("data")
        return TrainingMetadata(
            scene,
            is_demo,
            max_side=max_side,
            has_test_split=not settings.get("all_views"),
            digest=digest,
            psnr=metrics.get("psnr"),
            gaussian_count=metrics.get("gaussians"),
            is_antialiased=False,
        )
    is_3dgs_layout = model.parent.name.startswith("iteration_") and len(model.parents) > 2
    directory = model.parents[2] if is_3dgs_layout else model.parent
    cameras_path = directory / "cameras.json" if (directory / "cameras.json").is_file() else None
    if not (directory / "cfg_args").is_file():
        dataparser_paths = (parent / "dataparser_transforms.json" for parent in list(model.parents)[:2])
        dataparser_path = next((path for path in dataparser_paths if path.is_file()), None)
        return TrainingMetadata(cameras_path=cameras_path, dataparser_path=dataparser_path)
    arguments = _parse_cfg_args(directory / "cfg_args")
    return TrainingMetadata(
        scene=Path(arguments["source_path"]) if arguments.get("source_path") else None,
        image_directory=arguments.get("images"),
        resolution=arguments.get("resolution", -1),
        background="white" if arguments.get("white_background") else "black",
        has_test_split=arguments.get("eval"),
        is_antialiased=bool(arguments.get("kernel_size")) or arguments.get("antialiasing"),
        kernel_size=arguments.get("kernel_size") or None,
        holds_out_right_half=bool(arguments.get("train_test_exp") and arguments.get("eval")),
        exposure_path=directory / "exposure.json" if (directory / "exposure.json").is_file() else None,
        is_3dgs=True,
        cameras_path=cameras_path,
    )


def _parse_cfg_args(path: Path) -> Dict[str, Any]:
    """Return the literal values in `Namespace(...)`. Unlike 3DGS, this never evaluates the file as code."""
    try:
        call: Any = ast.parse(path.read_text("utf-8-sig", "replace").strip(), mode="eval").body
        literals = (keyword for keyword in call.keywords if isinstance(keyword.value, (ast.Constant, ast.UnaryOp)))
        return {keyword.arg: ast.literal_eval(keyword.value) for keyword in literals}
    except (SyntaxError, AttributeError, ValueError) as error:
        raise AddonsError(f"cannot read {path} ({error}); move the file and pass the scene directory") from error


def read_exposures(path: Path) -> Dict[str, torch.Tensor]:
    """Return each [3,4] transform that is not the identity, by image name."""
    try:
        exposures = {
            name: torch.tensor(rows).float().view(3, 4) for name, rows in json.loads(path.read_bytes()).items()
        }
    except (ValueError, TypeError, RuntimeError, AttributeError) as error:
        raise AddonsError(f"cannot read {path} ({error}); expected a 3×4 matrix for each image name") from error
    return {name: exposure for name, exposure in exposures.items() if not torch.equal(exposure, torch.eye(3, 4))}


def read_cameras(path: Path) -> List[CameraInfo]:
    """Read 3DGS's cameras.json, which has camera-to-world poses and no principal point."""
    cameras = []
    try:
        for entry in json.loads(path.read_bytes()):
            camera_to_world = torch.eye(4, dtype=torch.float64)
            camera_to_world[:3, :3] = camera_to_world.new_tensor(entry["rotation"])
            camera_to_world[:3, 3] = camera_to_world.new_tensor(entry["position"])
            width, height, *focal = (float(entry[key]) for key in ("width", "height", "fx", "fy"))
            is_valid = camera_to_world.isfinite().all() and all(0 < size < math.inf for size in (width, height, *focal))
            require(is_valid, "a value is not finite, or a size or focal length is 0 or less")
            pinhole = Pinhole((width, height), (focal[0], focal[1]), (width / 2, height / 2))
            cameras.append(CameraInfo(str(entry.get("img_name", "")), camera_to_world.inverse(), pinhole))
    except (KeyError, ValueError, TypeError, RuntimeError) as error:
        cause = f"missing key {error}" if isinstance(error, KeyError) else error
        raise AddonsError(f"cannot read {path} ({cause}); pass the scene directory instead") from error
    require(len(cameras) >= 2, f"{path} has {len(cameras)} cameras, fewer than 2; pass the scene directory instead")
    return sorted(cameras, key=lambda camera: camera.name)
