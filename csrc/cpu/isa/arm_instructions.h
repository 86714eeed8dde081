// The Arm instructions that only some processors have. See x86_instructions.h for why they are assembly.

// In GNU's assembler `.arch` replaces the target for the rest of the file, which would lose features such as SVE that
// the build's flags let GCC use. So a target of Armv8.2 or later is extended instead; an older one cannot be.
#if !defined(__clang__) && (defined(__ARM_FEATURE_SVE) || defined(__ARM_FEATURE_FP16_SCALAR_ARITHMETIC))
#define FUSEDOPS_ALLOW(extension) ".arch_extension " extension "\n\t"
#else
#define FUSEDOPS_ALLOW(extension) ".arch armv8.6-a\n\t"
#endif

struct NeonDot {
  static constexpr int kByteOffset = 0;

  // Each 32-bit lane of `sums` gains the products of its four signed bytes.
  static FUSEDOPS_INLINE Ints add_byte_dots(Ints sums, Words a, Words b) {
    asm(FUSEDOPS_ALLOW("dotprod") "sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
  }
};

struct NeonI8mm : NeonDot {
  // `a` and `b` each hold two rows of eight signed bytes. Lane 2i + j gains row i of `a` times row j of `b`.
  static FUSEDOPS_INLINE Ints add_byte_matrices(Ints sums, Words a, Words b) {
    asm(FUSEDOPS_ALLOW("i8mm") "smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
  }
};

struct NeonBf16 {
  // Each lane of `sums` gains the products of its two bf16 halves. It rounds to odd, and subnormals count as zero.
  static FUSEDOPS_INLINE Vec add_pair_dots(Vec sums, Words a, Words b) {
    asm(FUSEDOPS_ALLOW("bf16") "bfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
  }
};
