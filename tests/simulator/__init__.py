"""Runs the real controller against simulated ranks, nodes and storage, on a virtual clock.

A seed gives a `Scenario`: a config and a list of faults. `simulation.simulate` plays it, and `promises` checks the
controller after every event. All randomness comes from the seed, so a failure replays exactly.
"""
