// The shared GPU kernels, over NVIDIA's primitives.
#include "kernels_cuda/launch.h"
#include "kernels_cuda/tiles.h"

#include "gpu/kernels.h"
