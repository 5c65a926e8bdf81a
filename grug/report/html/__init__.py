"""Pages that need nothing but a browser: no script, and nothing to fetch.

`markup` builds escaped HTML, and `charts` draws inline SVG; neither knows about runs. `plots` turns a run's history
into charts, and `run` lays them out with the run's tables.
"""
