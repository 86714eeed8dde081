"""Takes a chat model's reply apart as it comes: into its thinking, its words and its tool calls."""
