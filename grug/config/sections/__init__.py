"""The config's sections, as frozen dataclasses.

A field's type says how its value is read and checked. The docstring under a field, like that of a section's class,
is its text in `--help`, the settings page and the JSON Schema: after changing one, run `scripts/generate-reference`.
"""
