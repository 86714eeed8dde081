// Sends each row of a batch to the attention kernel that suits its number of queries.

// A panel costs as much as about this many single queries, however few of its 16 lanes are used.
constexpr int64_t kMaxSingleQueries = 8;

inline void attention(const AttentionParams& p) {
  const int64_t group = p.heads / p.cache.kv_heads;
  std::vector<SingleQuery> singles;
  std::vector<QueryChunk> chunks;
  for (int64_t row = 0; row <= p.batch; ++row) {
    const QuerySpan tokens = p.queries_of(row);
    if (row < p.batch && tokens.count > 1 && tokens.count * group > kMaxSingleQueries) {
      for (int64_t kv_head = 0; kv_head < p.cache.kv_heads; ++kv_head) chunks.push_back({row, kv_head, group, tokens});
    } else {
      for (int64_t i = 0; i < tokens.count; ++i)
        singles.push_back({tokens.first + i, row, p.keys_of(row, tokens.count - 1 - i)});
    }
  }
  attend_singly(p, singles);
  attend_chunks(p, chunks);
}

// A replay makes a launch free, so the CPU gains nothing by joining these two.
inline void attention_step(const AttentionStepParams& p) {
  cache_write(p.write);
  attention(p.attend);
}
