"""`grug soak`: runs one config under several allocator policies, over many saves, and recommends one.

A policy is a list of overrides (`policies`). A trial is an ordinary run with those overrides, in a folder of its own,
which is measured from its events and then deleted (`trials`). `results` compares the policies and stores the outcome,
and `presentation` renders it.
"""
