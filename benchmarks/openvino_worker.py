"""Runs OpenVINO GenAI for openvino_engine.py, in the environment that has it. Each line in and out is JSON."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import openvino
import openvino_genai

COMPRESSIONS = {
    "int8": {"mode": nncf.CompressWeightsMode.INT8_ASYM},
    "int4": {"mode": nncf.CompressWeightsMode.INT4_SYM, "group_size": 128},
}


def converted(checkpoint: Path, kind: str) -> Path:
    """`kind` is fp16, int8 or int4."""
    folder = checkpoint / f"openvino-{kind}"
    if not folder.exists() and kind == "fp16":
        export = ["export", "openvino", "--task=text-generation-with-past", "--weight-format=fp16"]
        command = [str(Path(sys.executable).with_name("optimum-cli")), *export, f"--model={checkpoint}", str(folder)]
        subprocess.run(command, check=True)
    elif not folder.exists():
        model = openvino.Core().read_model(converted(checkpoint, "fp16") / "openvino_model.xml")
        shutil.copytree(converted(checkpoint, "fp16"), folder, ignore=shutil.ignore_patterns("openvino_model.*"))
        openvino.save_model(nncf.compress_weights(model, **COMPRESSIONS[kind]), folder / "openvino_model.xml", False)
    return folder


class Pipeline:
    """`LLMPipeline` is built on this class, which can also be stepped."""

    def __init__(self, checkpoint: str, kind: str, step_tokens: int, properties: dict[str, Any]) -> None:
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, step_tokens
        folder = converted(Path(checkpoint), kind)
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
        self._requests: list[Any] = []
        self._count = 0

    def prefill(self, prompts: list[list[int]]) -> list[int]:
        for request in self._requests:
            request.cancel()
        config = openvino_genai.GenerationConfig(max_new_tokens=1000, ignore_eos=True)
        self._requests = [
            self._pipeline.add_request(self._count + row, openvino.Tensor(np.array([prompt])), config)
            for row, prompt in enumerate(prompts)
        ]
        self._count += len(prompts)
        while not all(request.can_read() for request in self._requests):
            self._pipeline.step()
        return [next(iter(request.read().values())).generated_ids[0] for request in self._requests]

    def decode(self, steps: int) -> None:
        for _ in range(steps):
            self._pipeline.step()


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The libraries print their progress.
    pipeline = Pipeline(**json.loads(next(sys.stdin)))
    print("null", file=answers, flush=True)
    for line in sys.stdin:
        method, argument = json.loads(line)
        print(json.dumps(getattr(pipeline, method)(argument)), file=answers, flush=True)


if __name__ == "__main__":
    main()
