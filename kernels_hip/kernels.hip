// The shared GPU kernels, over AMD's primitives.
#include "kernels_hip/launch.h"
#include "kernels_hip/tiles.h"

#include "gpu/kernels.h"
