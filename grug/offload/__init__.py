"""State that lives in pinned host memory."""
