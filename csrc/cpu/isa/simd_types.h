// One register, seen as each element type. A C-style cast between these keeps the bits.
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using WrappingShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

using Quad = float __attribute__((vector_size(16)));

constexpr int kPanelVectors = kPanelWidth / kLanes;

template <typename T>
FUSEDOPS_INLINE T load_bits(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <typename T>
FUSEDOPS_INLINE void store_bits(void* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

// Subtracting zero is exact for every float, -0 included, so the compiler leaves a bare broadcast.
FUSEDOPS_INLINE Vec splat(float value) { return value - Vec{}; }
