"""A folder's weights, checked against its config."""

from pathlib import Path

import torch

from fusedops.models.checkpoints import names
from fusedops.models.checkpoints.files import weight_files
from fusedops.models.checkpoints.stored.matrix import StoredMatrix
from fusedops.models.checkpoints.tensors import FLOATS, Tensors
from fusedops.models.config import Config

_EMBEDDING, _HEAD = f"{names.EMBEDDING}.weight", f"{names.HEAD}.weight"
_COMPARED_ROWS = 512


class Checkpoint:
    """Making one raises for a tensor that is missing, malformed, or unexpected and able to change the result."""

    def __init__(self, folder: Path, config: Config) -> None:
        self.tensors = tensors = Tensors(folder, *weight_files(folder), names.canonical)
        self.stacks_experts = any(name.endswith(".experts.down_proj") for name in tensors)
        self.matrices: dict[str, StoredMatrix] = {}  # By the weight's name.
        self.vectors: dict[str, Tensors] = {}  # Where each is read from.
        # A tied model may store its one matrix under either name.
        layers = {name.rpartition(".")[0] for name in tensors}
        absent = next((n for n in (_HEAD, _EMBEDDING) if config.tied and n.removesuffix(".weight") not in layers), None)
        for name, shape in names.tensor_shapes(config, stacked_experts=self.stacks_experts):
            if len(shape) == 1 or name.endswith("conv1d.weight"):
                tensors.claim(name, shape, FLOATS)
                self.vectors[name] = tensors
            elif name != absent:
                self.matrices[name] = config.open_matrix(tensors, name, shape)
        if absent is not None:
            self.matrices[absent] = self.matrices[_HEAD if absent == _EMBEDDING else _EMBEDDING]

        if unexpected := [name for name in tensors.unclaimed() if not self._adds_zeros(name)]:
            others = f" (and {len(unexpected) - 1} more)" if len(unexpected) > 1 else ""
            raise tensors.error(f"unexpected tensor {unexpected[0]}{others}")

    def head_is_embedding(self) -> bool:
        """Some tied checkpoints store the head as well. If it differs, it is used, as in transformers."""
        head, embedding = self.matrices[_HEAD], self.matrices[_EMBEDDING]
        rows, columns = map(range, head.shape)
        spans = (rows[begin : begin + _COMPARED_ROWS] for begin in rows[::_COMPARED_ROWS])
        return head is embedding or all(torch.equal(head.real(s, columns), embedding.real(s, columns)) for s in spans)

    def _adds_zeros(self, name: str) -> bool:
        """Quantisers write a bias or zero points for layers that have none."""
        is_addend = name.endswith((".bias", ".weight_zero_point")) and self.tensors.dtype(name) is not None
        return is_addend and not self.tensors.read(name).float().any()
