"""CPU tensors that report a CUDA device and follow its rules. The GPU index is a storage tag, so views share it."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SYNCHRONIZING_OPS = {
    "item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "__repr__", "__contains__",
    "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "equal", "allclose", "bincount",
    "inverse", "linalg_inv", "linalg_eigvalsh", "coalesce",
}  # fmt: skip
_INDEXING_OPS = {"__getitem__", "__setitem__", "index_put_", "index_put"}
_DEVICE_AGNOSTIC_OPS = {
    "data", "_has_compatible_shallow_copy_type", "_parse_to", "view_as", "expand_as", "detach", "shape", "dtype", "dim",
    "numel", "__len__", "__hash__", "requires_grad", "is_sparse", "is_contiguous", "data_ptr", "_set_grad_enabled",
}  # fmt: skip
_COLLECTIVES = {"all_gather", "all_reduce"}
_NCCL_DTYPES = {torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64}


def collect_tensors(*values):
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple, dict)) and value:
            tensors += collect_tensors(*(value.values() if isinstance(value, dict) else value))
    return tensors


def _get_storage(tensor):
    with torch._C.DisableTorchFunction():
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def get_gpu_index(tensor):
    """Return the GPU index of `tensor`, or None for a CPU tensor."""
    return getattr(_get_storage(tensor), "gpu", None)


def tag_tensors(result, gpu):
    for tensor in collect_tensors(result) if gpu is not None else ():
        _get_storage(tensor).gpu = gpu
    return result


def make_device(gpu):
    return torch.device("cpu") if gpu is None else torch.device("cuda", gpu)


class DevicePlacementMode(TorchFunctionMode):
    def __init__(self, on_read):
        super().__init__()
        self.current_gpu, self.backward_gpu, self._on_read = 0, None, on_read

    def parse_gpu_index(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return None if device.type != "cuda" else self.current_gpu if device.index is None else device.index

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", "")
        if name in _DEVICE_AGNOSTIC_OPS:
            return function(*args, **kwargs)
        tensors = collect_tensors(args, kwargs)
        first_gpu = get_gpu_index(tensors[0]) if tensors else None
        if name in ("device", "is_cuda", "is_cpu", "get_device") and tensors:
            attributes = {
                "device": make_device(first_gpu),
                "is_cuda": first_gpu is not None,
                "is_cpu": first_gpu is None,
            }
            return attributes.get(name, -1 if first_gpu is None else first_gpu)
        if name == "device":
            return function(*args, **kwargs)
        if name in ("to", "cuda", "cpu", "type_as") or (name == "as_tensor" and tensors):
            return self._move_tensor(name, *args, **kwargs)
        if name == "pin_memory":
            return args[0]
        if name in ("numpy", "__array__") and first_gpu is not None:
            raise TypeError(f"can't convert {make_device(first_gpu)} device type tensor to numpy")

        if name == "__deepcopy__":
            gpu = first_gpu
        elif name == "copy_" or (name == "__setitem__" and not collect_tensors(args[1])):  # copy into a slice
            gpu = first_gpu
            self._report_read(name, first_gpu is None and get_gpu_index(tensors[-1]) is not None)
        elif kwargs.get("device") is not None:
            gpu = self.parse_gpu_index(kwargs["device"])
            kwargs["device"] = kwargs["device"] if gpu is None else "cpu"
        else:
            gpu = self._get_common_gpu(name, args, tensors)
        self._validate_call(name, args, kwargs, tensors, gpu)
        if name in ("backward", "grad"):
            self.backward_gpu = gpu
        return tag_tensors(function(*args, **kwargs), gpu)

    def _get_common_gpu(self, name, args, tensors):
        if name in _INDEXING_OPS:  # indices may be on the CPU
            tensors = [
                args[0],
                *collect_tensors(args[2:]),
                *(t for t in collect_tensors(args[1]) if get_gpu_index(t) is not None),
            ]
        gpus = {get_gpu_index(tensor) for tensor in tensors if tensor.dim() or get_gpu_index(tensor) is not None}
        if len(gpus) > 1:
            devices = " and ".join(str(make_device(gpu)) for gpu in gpus)
            raise RuntimeError(f"{name} expected all tensors to be on the same device, but found {devices}")
        return next(iter(gpus), None)

    def _validate_call(self, name, args, kwargs, tensors, gpu):
        generator = kwargs.get("generator")
        if generator is not None and generator.device.type != make_device(gpu).type:
            raise RuntimeError(f"{name} on {make_device(gpu)} received a generator on {generator.device}")
        if name in _COLLECTIVES:
            assert gpu == self.current_gpu, f"NCCL's {name} requires tensors on cuda:{self.current_gpu}"
            assert all(t.dtype in _NCCL_DTYPES and t.is_contiguous() for t in tensors), (
                f"NCCL's {name} requires contiguous tensors of a supported dtype"
            )
            assert len({tensor.shape for tensor in tensors}) == 1, f"NCCL's {name} requires equal shapes"
        uses_gpu_mask = name in _INDEXING_OPS and any(
            t.dtype == torch.bool and get_gpu_index(t) is not None for t in collect_tensors(args[1])
        )
        is_scalar_fill = name == "__setitem__" and not isinstance(args[2], Tensor)
        self._report_read(
            name, gpu is not None and (name in _SYNCHRONIZING_OPS or (uses_gpu_mask and not is_scalar_fill))
        )

    def _report_read(self, name, is_read):
        if is_read:
            self._on_read(name)

    def _move_tensor(self, name, tensor, *args, **kwargs):
        source = target = get_gpu_index(tensor)
        specifiers = [*args, *(value for key, value in kwargs.items() if key in ("device", "dtype", "other"))]
        dtypes = [getattr(value, "dtype", value) for value in specifiers if isinstance(value, (torch.dtype, Tensor))]
        if name in ("cuda", "cpu"):
            target = self.parse_gpu_index(name)
        for value in specifiers:
            if isinstance(value, Tensor):
                target = get_gpu_index(value)
            elif isinstance(value, (str, torch.device)) or type(value) is int:
                target = self.parse_gpu_index(value)
        self._report_read(name, source is not None and target is None)
        return tag_tensors(
            tensor.to(*dtypes or [tensor.dtype], copy=kwargs.get("copy", False) or target != source), target
        )
