"""The launcher's view of one attempt: its ranks, their restore and saves, and how it ended."""
