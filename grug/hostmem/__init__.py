"""Host memory: finding jemalloc, proving its settings, and measuring processes."""
