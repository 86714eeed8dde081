#!/usr/bin/env bash
# Stands in for the C++ compiler, and builds a library whose AVX-512 and newer instructions are emulated. That library
# claims every feature, so the tests that name no backend run on kernels that this processor lacks.
set -euo pipefail
host=$(dirname "$(realpath "$0")")/host
emulating=(clang++-22 "-I$host" -include "$host/emulated.h")

case " $* " in
  *" --version "*) echo "g++ with emulated instructions, $(cat "$0" "$host"/*.* "$host"/cpu/isa/* | sha256sum)" ;;
  */isa/avx512.cpp*) exec "${emulating[@]}" "${@/#*\/isa\/avx512.cpp/$host/isa_avx512.cpp}" -O1 -mavx2 -mfma -mf16c -Wno-psabi ;;
  */isa/avx2.cpp*) exec "${emulating[@]}" "$@" -O1 -mavx2 -mfma -mf16c ;;
  */main.cpp\ *)
    sed -i "s#csrc/cpu/processor.cpp#$host/any_processor.cpp#" main.cpp
    exec c++ "$@"
    ;;
  *) exec c++ "$@" ;;
esac
