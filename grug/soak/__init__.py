"""`grug soak`: one config under several allocator policies, over many saves."""
