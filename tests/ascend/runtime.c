// What a kernel built for the host calls, and the loop that runs its programs.
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// MLIR's descriptor: after the offset come the sizes, then the strides.
typedef struct {
  char *allocated, *data;
  int64_t offset, extents[];
} Memref;

typedef struct {
  int64_t rank;
  Memref* memref;
} UnrankedMemref;

// Tiles hold NaN until they are written, as on-chip memory holds anything.
void* _mlir_memref_to_llvm_alloc(size_t bytes) { return memset(malloc(bytes), 0xFF, bytes); }

void _mlir_memref_to_llvm_free(void* tile) { free(tile); }

static void copy(char* to, const char* from, int64_t rank, int64_t element, const int64_t* sizes,
                 const int64_t* to_strides, const int64_t* from_strides) {
  if (rank == 0 || (rank == 1 && *to_strides == 1 && *from_strides == 1)) {
    memmove(to, from, (rank ? *sizes : 1) * element);
    return;
  }
  for (int64_t i = 0; i < *sizes; ++i) {
    copy(to + i * *to_strides * element, from + i * *from_strides * element, rank - 1, element, sizes + 1,
         to_strides + 1, from_strides + 1);
  }
}

void memrefCopy(int64_t element, UnrankedMemref* source, UnrankedMemref* target) {
  const Memref *from = source->memref, *to = target->memref;
  const int64_t rank = source->rank;
  copy(to->data + to->offset * element, from->data + from->offset * element, rank, element, from->extents,
       to->extents + rank, from->extents + rank);
}

typedef union {
  uint32_t bits;
  float value;
} Float;

static float from_bf16(uint16_t bits) { return (Float){.bits = (uint32_t)bits << 16}.value; }

// LLVM moves bf16 values as floats and narrows them again with this, which GCC 12 lacks. Nothing needs rounding.
float __truncsfbf2(float value) { return (Float){.bits = (Float){.value = value}.bits >> 16}.value; }

#define AT(Type, matrix, row, column) \
  ((Type*)(matrix)->data)[(matrix)->offset + (row) * (matrix)->extents[2] + (column) * (matrix)->extents[3]]

// c += a b, summed in 32 bits like the cube unit. Each operand comes as its rank and its descriptor.
#define DEFINE_MATMUL(name, Type, Sum, widen)                                           \
  void name(int64_t, Memref* a, int64_t, Memref* b, int64_t, Memref* c) {               \
    const int64_t rows = a->extents[0], depth = a->extents[1], columns = b->extents[1]; \
    Sum wide[depth][columns], sums[columns];                                            \
    for (int64_t k = 0; k < depth; ++k)                                                 \
      for (int64_t j = 0; j < columns; ++j) wide[k][j] = widen(AT(Type, b, k, j));      \
    for (int64_t i = 0; i < rows; ++i) {                                                \
      for (int64_t j = 0; j < columns; ++j) sums[j] = AT(Sum, c, i, j);                 \
      for (int64_t k = 0; k < depth; ++k) {                                             \
        const Sum factor = widen(AT(Type, a, i, k));                                    \
        for (int64_t j = 0; j < columns; ++j) sums[j] += factor * wide[k][j];           \
      }                                                                                 \
      for (int64_t j = 0; j < columns; ++j) AT(Sum, c, i, j) = sums[j];                 \
    }                                                                                   \
  }

DEFINE_MATMUL(matmul_f32, float, float, (float))
DEFINE_MATMUL(matmul_f16, _Float16, float, (float))
DEFINE_MATMUL(matmul_bf16, uint16_t, float, from_bf16)
DEFINE_MATMUL(matmul_i8, int8_t, int32_t, (int32_t))

static sigjmp_buf faulted;

static void on_fault(int) { siglongjmp(faulted, 1); }

// Runs the programs last first, so that none relies on an earlier one. Returns 1 if one touches a guard band.
int run_programs(void (*entry)(int64_t*), int64_t* slots, int64_t* program_id, int programs) {
  struct sigaction ours = {.sa_handler = on_fault}, theirs;
  sigaction(SIGSEGV, &ours, &theirs);
  const int fault = sigsetjmp(faulted, 1);
  if (!fault) {
    for (*program_id = programs - 1; *program_id >= 0; --*program_id) entry(slots);
  }
  sigaction(SIGSEGV, &theirs, NULL);
  return fault;
}
