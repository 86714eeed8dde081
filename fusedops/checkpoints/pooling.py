"""The files in which sentence-transformers says how a model's states become one embedding."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from fusedops.checkpoints.files import POOLING_FILES, blaming
from fusedops.checkpoints.settings import refuse_unknown, require

_MODULES, _, _PROMPTS = POOLING_FILES
_LAST_TOKEN_KEYS = ("pooling_mode", "pooling_mode_lasttoken")
_HARMLESS_KEYS = ("embedding_dimension", "word_embedding_dimension", "include_prompt")


class Pooling(NamedTuple):
    """The files' contents by name. They matter only to `embed`, so they are not checked before that."""

    files: dict[str, bytes]

    @classmethod
    def read(cls, folder: Path) -> "Pooling":
        paths = (path for pattern in POOLING_FILES for path in folder.glob(pattern) if path.is_file())
        return cls({str(path.relative_to(folder)): path.read_bytes() for path in paths})

    @property
    def is_declared(self) -> bool:
        return _MODULES in self.files

    def write(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    def require_last_token(self) -> None:
        """Raises ValueError if the model was trained to be embedded in any other way."""
        with blaming(Path(_MODULES)):
            for module in self._parsed(_MODULES, []):
                kind = module["type"].rpartition(".")[2]
                require("module", kind, kind in ("Transformer", "Pooling", "Normalize"), "one that has no weights")
                if kind == "Pooling":
                    _check_pooling(self._parsed(f"{module['path']}/config.json", {}))
        with blaming(Path(_PROMPTS)):
            settings = self._parsed(_PROMPTS, {})
            name = settings.get("default_prompt_name")
            require("default_prompt_name", name, not (settings.get("prompts") or {}).get(name), "null")

    def _parsed(self, name: str, default: Any) -> Any:
        return json.loads(self.files[name]) if name in self.files else default


def _check_pooling(settings: dict[str, Any]) -> None:
    switched_on = {key: value for key, value in settings.items() if value is not False}
    refuse_unknown("pooling", switched_on, _LAST_TOKEN_KEYS + _HARMLESS_KEYS)
    mode = settings.get("pooling_mode") or ("lasttoken" if settings.get("pooling_mode_lasttoken") else "mean")
    require("pooling mode", mode, mode in ("lasttoken", ["lasttoken"]), "lasttoken")
