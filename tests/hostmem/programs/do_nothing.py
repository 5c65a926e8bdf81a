"""Starts Python, which is enough for grug to read its allocator back."""
