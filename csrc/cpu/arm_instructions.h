// The Arm instructions that only some processors have. See x86_instructions.h for why they are assembly.

struct NeonDot {
  // Each 32-bit lane of `sums` gains the products of its four signed bytes.
  static FUSEDOPS_INLINE Ints add_byte_dots(Ints sums, Words a, Words b) {
    asm(".arch armv8.6-a\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
  }
};

struct NeonI8mm : NeonDot {
  // `a` and `b` each hold two rows of eight signed bytes. Lane 2i + j gains row i of `a` times row j of `b`.
  static FUSEDOPS_INLINE Ints add_byte_matrices(Ints sums, Words a, Words b) {
    asm(".arch armv8.6-a\n\tsmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
  }
};

struct NeonBf16 {
  // Each lane of `sums` gains the products of its two bf16 halves. It rounds to odd, and subnormals count as zero.
  static FUSEDOPS_INLINE Vec add_pair_dots(Vec sums, Words a, Words b) {
    asm(".arch armv8.6-a\n\tbfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
  }
};
