// What an extension of the instruction set may replace. Whatever is null stays as it is.

struct DotTile;
struct KeyList;
struct PackedKernel;
struct QueryChunk;

using DotTileFunction = void (*)(const DotTile&);
using SplitFunction = void (*)(const AttentionParams&, int64_t token, int64_t kv_head, const KeyList&,
                               const KeyList& next, float* partials);

struct ExtendedTiles {
  const PackedKernel* (*packed_kernel)(const GemmParams&) = nullptr;  // Gives null for a product that it leaves.
  void (*attend_bf16_panels)(const AttentionParams&, const QueryChunk&, int64_t first, int64_t panels) = nullptr;
  int64_t (*multiply_probe)(int64_t rounds) = nullptr;
  const DotTileFunction* bf16_dot_tiles = nullptr;  // For a plain weight, by the number of rows less one.
  SplitFunction (*split_function)(const AttentionParams&) = nullptr;  // For decode attention. It may give null.
};

// Those of the extension in use. Each extensions_*.h defines it.
inline ExtendedTiles extended_tiles();
