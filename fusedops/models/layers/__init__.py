"""The blocks of a decoder layer. A step is recorded and replayed, so they may use only fused ops and views."""
