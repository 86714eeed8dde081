"""OpenVINO GenAI as a rival. Its exporter needs an older transformers, so it runs in a process of another Python."""

import json
import os
import subprocess
import weakref
from pathlib import Path
from typing import Any

import torch

SETTINGS: dict[str, tuple[int, dict[str, Any]]] = {  # The most tokens of a step, and the plugin's properties.
    "whole prompts": (1 << 20, {}),
    "chunks of 256, x in groups of 128": (256, {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 128}),
    "whole prompts, fp16 cache": (1 << 20, {"KV_CACHE_PRECISION": "f16"}),
}


class OpenVino:
    def __init__(self, python: Path, folder: Path, quant: str | None, setting: str) -> None:
        self._log = folder / "openvino.log"
        with self._log.open("a") as log:
            self._worker = subprocess.Popen(
                [python, Path(__file__).with_name("openvino_worker.py")],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True,
                env={**os.environ, "CI": "true"},  # That switches its telemetry off.
            )  # fmt: skip
        weakref.finalize(self, self._worker.communicate)
        step_tokens, properties = SETTINGS[setting]
        properties = {**properties, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
        self._ask(
            {"checkpoint": str(folder), "kind": quant or "fp16", "step_tokens": step_tokens, "properties": properties}
        )

    def prefill(self, prompts: list[list[int]]) -> list[int]:
        return self._ask(["prefill", prompts])

    def decode(self, steps: int) -> None:
        self._ask(["decode", steps])

    def _ask(self, message: Any) -> Any:
        assert self._worker.stdout is not None
        print(json.dumps(message), file=self._worker.stdin, flush=True)
        if not (answer := self._worker.stdout.readline()):
            raise RuntimeError(f"OpenVINO failed:\n{self._log.read_text()[-2000:]}")
        return json.loads(answer)
