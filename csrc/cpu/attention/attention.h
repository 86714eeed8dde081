// Sends each row of a batch to the attention kernel that suits it.
//
// The two kernels round differently. So that a token's result does not depend on how its prompt was cut, every row of
// several queries goes to the panels, however few of their lanes it fills, and so does a row of one in a call that is
// declared to be prefill.

inline void attention(const AttentionParams& p) {
  const int64_t group = p.heads / p.cache.kv_heads;
  std::vector<SingleQuery> singles;
  std::vector<QueryChunk> chunks;
  for (int64_t row = 0; row <= p.batch; ++row) {
    const QuerySpan tokens = p.queries_of(row);
    if (row < p.batch && tokens.count > (p.is_prefill ? 0 : 1)) {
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
