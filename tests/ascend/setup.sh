#!/usr/bin/env bash
# Creates the environment in which the Ascend kernels are compiled and emulated. It is apart from the project's
# own because Triton-Ascend installs under the name triton.
set -euo pipefail
venv=$(realpath -m "${1:?usage: setup.sh VENV_DIR}")
cd "$(dirname "$0")/../.."

for tool in gcc mlir-translate-19 llc-19; do
  if ! command -v "$tool" >/dev/null; then
    echo "$tool is missing: on Debian or Ubuntu, install gcc, mlir-19-tools and llvm-19" >&2
    exit 1
  fi
done

"${PYTHON:-python3}" -m venv "$venv"
pip=("$venv/bin/pip" install --quiet --no-compile)
"${pip[@]}" torch==2.13.0
"${pip[@]}" --editable ".[dev]" pybind11
"$venv/bin/pip" uninstall --quiet --quiet --yes triton  # A CUDA build of torch brings it.
# Pinned, since the tests call the compiler's internals.
"${pip[@]}" --no-deps --force-reinstall triton-ascend==3.2.0 ascendnpu-ir==1.2.0
