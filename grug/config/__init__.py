"""From files, objects, the shell and the command line to one checked config, with the origin of every value.

`sections` and `schema` declare the settings as frozen dataclasses. `parsing` turns each source into a `tree` of
checked values with their origins. `loading` merges those trees from weakest to strongest, with `env` for the
environment variables, `groups` for those of chosen workers and `hardware` for what the accelerator implies, and then
runs the `checks` that need several settings. It reports every problem at once, or returns a `Resolved`, which is what
the rest of grug reads and what a run directory stores. `catalog` and `reference` describe the same dataclasses for
`--help` and the manual, and `draccus_codecs` makes them work in plain draccus.

Nothing here imports JAX or Ray.
"""
