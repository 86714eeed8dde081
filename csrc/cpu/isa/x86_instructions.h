// The x86 instructions that only some processors with AVX2 or AVX-512 have. They are written as assembly, so that the
// tiles which use them need no compiler target of their own, and can share their templates with the rest.

// Each 32-bit lane of `sums` gains the products of its four unsigned by signed bytes.
struct Vnni {
  static constexpr int kByteOffset = 128;  // Makes a signed weight an unsigned one.

  static FUSEDOPS_INLINE Ints add_byte_dots(Ints sums, Words unsigned_bytes, Words signed_bytes) {
#if FUSEDOPS_VECTOR_BITS == 512
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(unsigned_bytes), "x"(signed_bytes));
#endif
    return sums;
  }
};

#if FUSEDOPS_VECTOR_BITS == 512

// Each lane of `sums` gains the products of its two bf16 halves. Subnormal inputs and results count as zero.
struct Avx512Bf16 {
  static FUSEDOPS_INLINE Vec add_pair_dots(Vec sums, Words a, Words b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
};

// AMX has eight tile registers, of up to 16 rows of 64 bytes. Strides are in bytes.
struct Amx {
  static FUSEDOPS_INLINE void load_config(const void* config) {
    asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
  }
  static FUSEDOPS_INLINE void release() { asm volatile("tilerelease"); }

  template <int T>
  static FUSEDOPS_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(T));
  }

  template <int T>
  static FUSEDOPS_INLINE void load(const void* source, int64_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" : : "i"(T), "r"(source), "r"(stride) : "memory");
  }

  template <int T>
  static FUSEDOPS_INLINE void store(void* target, int64_t stride) {
    asm volatile("tilestored %%tmm%c0, (%1,%2,1)" : : "i"(T), "r"(target), "r"(stride) : "memory");
  }

  // C[row][column] += A[row][i] . B[i][column], where each element of A and B is a pair of bf16 values, and C is fp32.
  // Subnormal inputs and results count as zero.
  template <int C, int A, int B>
  static FUSEDOPS_INLINE void multiply_add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
  }

  // The same, where each element is four bytes, signed in A and unsigned in B, and C is int32.
  template <int C, int A, int B>
  static FUSEDOPS_INLINE void multiply_add_bytes() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
  }
};

#endif
