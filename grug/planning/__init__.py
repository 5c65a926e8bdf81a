"""What a run would do, worked out without starting it. Everything here is a pure function of a resolved config.

`plan` merges the layers of the environment and fills in each rank's placeholders. `grug plan` shows the result,
and each supervisor calls the same code with its node's own environment added, so the two cannot drift apart.
`diff` compares two configs, and `unused` finds the settings that a user's own command would never see.
"""
