"""One step of a patch. All are chosen before any is made, so that a loader can learn which weights will be packed."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fusedops.integrations.patching.shared_weight import Storage


class Swap(NamedTuple):
    """It knows modules only by name, since a reference would keep their float weights alive."""

    kind: str
    op: str
    names: tuple[str, ...]
    weights: dict[str, Storage]  # By the name of the parameter.
    apply: Callable[[Any], None]  # Takes the model.
