// The bindings are compiled once for the CPU and once for a GPU. Either header defines:
//
//   FUSEDOPS_KERNELS(m)            opens the block that registers kernels for the device
//   FUSEDOPS_TABLE_KERNELS(m)      the same for an op that on a GPU is served by a table, in fusedops/gpu/
//   kChecksIndices                 whether a binding may read the values in a tensor
//   word_bytes(format)             the size of a word in the device's packed layout
//   kernels(), launch()            the kernel table, and the way to run one of them on a tensor's device
//   note_viewed(), note_copied()   what a recording must know; a GPU's graphs find out by themselves
//   recorded_memory(bytes)         where a result goes while a recording is being made, or else null
#pragma once

#ifdef FUSEDOPS_GPU
#include "bindings/gpu/backend.h"
#else
#include "bindings/cpu/backend.h"
#endif
