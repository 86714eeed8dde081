"""What `patch(frozen=True)` adds: it chooses the weights to pack, and puts a `FrozenWeight` in the place of each."""
