#!/usr/bin/env bash
# Creates the environment in which the Ascend kernels are compiled and emulated. It has Triton-Ascend, which installs
# under the name triton, and borrows every other package from the project's own environment.
set -euo pipefail
venv=$(realpath -m "${1:?usage: setup.sh VENV_DIR PYTHON}")
python=${2:?the Python of an environment that has fusedops}
cd "$(dirname "$0")/../.."

for tool in gcc mlir-translate-19 llc-19; do
  if ! command -v "$tool" >/dev/null; then
    echo "$tool is missing: on Debian or Ubuntu, install gcc, mlir-19-tools and llvm-19" >&2
    exit 1
  fi
done

site_packages='import sysconfig; print(sysconfig.get_path("purelib"))'
"$python" -m venv --clear --without-pip "$venv"
own=$("$venv/bin/python" -c "$site_packages")
# Pinned, since the tests call the compiler's internals.
"$python" -m pip install --quiet --no-deps --target "$own" triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11
"$python" -c "import sysconfig; print(f'import site; site.addsitedir({sysconfig.get_path(\"purelib\")!r})')" >"$own/project.pth"
