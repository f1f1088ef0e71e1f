"""Reads slices of tensors from weight files, without loading the rest and without running any code from them."""

import logging
import math
import pickle
import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..core.errors import ModelError, OutriderError, first_line, name_some
from ..core.model_spec import ModelSource, Shapes
from .dummy import DummyTensor
from .hub import fetch_weights
from .tensor_names import is_activation_scale, is_derived, is_shipped_extra, unwrapped

logger = logging.getLogger(__name__)

ALL = slice(None)
CPU = torch.device("cpu")
_MAX_COPIED_VALUES = 2**22  # Copying a tensor holds the GIL, so larger ones are always memory-mapped.


@dataclass(frozen=True, slots=True)
class Shard:
    """The part of a module's [out_features, in_features] matrix that one rank holds."""

    module: str
    outputs: slice
    inputs: slice | None = None  # If this is set, each rank's result is a partial sum.
    expert: int | None = None  # This is set only if the module is a stack of experts.

    @property
    def width(self) -> int:
        """The number of outputs."""
        return int(self.outputs.stop - self.outputs.start)


class Checkpoint:
    """The tensors in a set of safetensors or PyTorch files, by name."""

    def __init__(
        self, paths: Iterable[Path], error_type: type[OutriderError] = ModelError, copy_small: bool = False
    ) -> None:
        """`copy_small` copies small tensors instead of mapping them.

        It is meant for files that are read often, because safetensors leaks two integers at each read of a mapping.
        """
        self._error_type = error_type
        self.model_name = "the checkpoint"  # Error messages use this name.
        self.shapes: Shapes = {}
        self._mapped: dict[str, Any] = {}  # Slicing one of these values gives a tensor.
        self.left_out: dict[str, Any] = {}  # The files hold these tensors, under these names, but the model lacks them.
        self._unlogged: set[str] = set()  # These ones are expected, or have an effect all the same.
        self._file_names: dict[str, str] = {}  # Errors call a renamed tensor by its name in the file.
        self._aliases: dict[str, Callable[..., Tensor]] = {}
        for path in paths:
            try:
                self._open(path, copy_small)
            except pickle.UnpicklingError:
                raise error_type(f"{path} is damaged, or holds objects other than weights") from None
            except Exception as error:  # safetensors, zipfile and pickle each have their own error types.
                raise error_type(f"cannot read {path}: {first_line(error)}") from None

    @classmethod
    def of_model(cls, source: ModelSource, shapes: Shapes, device: torch.device = CPU) -> "Checkpoint":
        """Opens a model's weight files. A dummy model has none, and gets random tensors of `shapes` on `device`."""
        checkpoint = cls(fetch_weights(source) if source.tensors is None else ())
        checkpoint.add_tensors(source.tensors or {})
        checkpoint.model_name = source.name
        checkpoint.rename(lambda name: None if is_derived(name) else unwrapped(name))
        if source.is_dummy:
            checkpoint.shapes = dict(shapes)
            checkpoint._mapped = {name: DummyTensor(name, shape, device) for name, shape in shapes.items()}
        return checkpoint

    def add_tensors(self, tensors: Mapping[str, Any]) -> None:
        """Adds tensors that are in no file. They are not copied."""
        self._mapped |= tensors
        self.shapes |= {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def _open(self, path: Path, copy_small: bool) -> None:
        if path.suffix == ".safetensors":
            file = safe_open(path, framework="pt")
            copier = safe_open(path, framework="pt", backend="pread") if copy_small else file
            for name in file.keys():  # noqa: SIM118 (not a dict)
                is_small = 0 < math.prod(file.get_slice(name).get_shape()) <= _MAX_COPIED_VALUES
                self._mapped[name] = (copier if is_small else file).get_slice(name)
                self.shapes[name] = tuple(self._mapped[name].get_shape())
        else:
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            for name, tensor in tensors.items():
                if not isinstance(tensor, Tensor) and is_derived(name):  # A module's extra state may be any value.
                    continue
                self._mapped[name] = tensor.detach()
                self.shapes[name] = tuple(tensor.shape)

    def read(self, name: str, *index: slice | int) -> Tensor:
        """Returns a tensor, or a slice of it. The result may be a view of the file."""
        if name in self._aliases:
            return self._aliases[name](*index)
        try:
            tensor: Tensor = self._mapped[name][index or (ALL if self.shapes[name] else ...)]
        except SafetensorError as error:
            raise self._error_type(f"cannot read the tensor {self.file_name(name)}: {first_line(error)}") from None
        return tensor

    def read_unquantized(self, name: str, *index: slice | int) -> Tensor:
        """Works like `read`, but refuses integers and 8-bit floats, whose values mean nothing without their scales."""
        tensor = self.read(name, *index)
        if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
            raise self._error_type(
                f"{self.file_name(name)} of {self.model_name} is {tensor.dtype}, "
                "but no quantization_config says how to read it"
            )
        return tensor

    def read_typed(self, name: str, dtypes: Collection[torch.dtype], *index: slice | int) -> Tensor:
        """Works like `read`, but refuses a tensor that has none of the dtypes that its quantized format allows."""
        tensor = self.read(name, *index)
        if tensor.dtype not in dtypes:
            raise self._error_type(
                f"{self.file_name(name)} of {self.model_name} is {tensor.dtype}, but its quantization_config "
                f"needs {' or '.join(map(str, dtypes))}"
            )
        return tensor

    def check_scales(self, name: str, scales: Tensor) -> None:
        """Refuses the named tensor unless the scales that came from it are all finite."""
        if not scales.float().isfinite().all():
            raise self.refusal(name, "gives a scale that is NaN or infinite")

    def refusal(self, name: str, fault: str) -> OutriderError:
        """Returns the error for a tensor whose content cannot be used."""
        return self._error_type(f"{self.file_name(name)} of {self.model_name} {fault}")

    def dtype(self, name: str) -> torch.dtype:
        return self.read(name, *[slice(0, 1)] * len(self.shapes[name])).dtype

    def file_name(self, name: str) -> str:
        """Returns the name that a tensor has in its file."""
        return self._file_names.get(name, name)

    def rename(self, new_name: Callable[[str], str | None]) -> None:
        """Renames every tensor, and leaves out those whose new name is None."""
        old_names: dict[str, str] = {}
        for old in self.shapes:
            if (new := new_name(old)) is None:
                self.left_out[self.file_name(old)] = self._mapped[old]
            elif (other := old_names.setdefault(new, old)) != old:
                both = f"as {self.file_name(other)} and as {self.file_name(old)}"
                raise self._error_type(f"{self.model_name} holds one tensor twice, {both}")
        self.shapes = {new: self.shapes[old] for new, old in old_names.items()}
        self._mapped = {new: self._mapped[old] for new, old in old_names.items()}
        self._file_names = {new: self.file_name(old) for new, old in old_names.items()}

    def add_alias(self, name: str, shape: tuple[int, ...], read: Callable[..., Tensor]) -> None:
        """Offers the values of a stored tensor, or some of them, under another name. `read` is given the slices."""
        if name not in self.shapes:  # `check_fits` must still see a tensor of that name in the files.
            self.shapes[name] = shape
            self._aliases[name] = read

    def use_left_out(self, name: str) -> Tensor:
        """Returns a copy of a tensor in `left_out`, which is then no longer logged as having no effect."""
        self._unlogged.add(name)
        tensor: Tensor = self.left_out[name][...]
        return tensor.clone()

    def log_left_out(self) -> None:
        if ignored := self.left_out.keys() - self._unlogged:
            logger.warning("Ignoring tensors of %s that have no effect: %r", self.model_name, name_some(ignored))

    def check_fits(self, required: Shapes, optional: Shapes, model_name: str) -> None:
        """Raises ModelError, naming the tensors, if any is missing, unexpected or of the wrong shape."""
        wanted = optional | required
        found = self.shapes.keys() - self._aliases.keys()
        misshapen = [
            f"{self.file_name(name)} is {list(self.shapes[name])} instead of {list(wanted[name])}"
            for name in found & wanted.keys()
            if self.shapes[name] != wanted[name]
        ]
        unexpected = [self.file_name(name) for name in found - wanted.keys()]
        faults = {"missing": required.keys() - found, "unexpected": unexpected, "misshapen": misshapen}
        if listed := [f"{kind} tensors: {name_some(names)}" for kind, names in faults.items() if names]:
            raise ModelError(f"the weights of {model_name} do not fit its config; {'; '.join(listed)}")
        self._unlogged |= {name for name in self.left_out if is_shipped_extra(name) or is_activation_scale(name)}
        self.log_left_out()
