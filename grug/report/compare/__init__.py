"""`grug compare`: each later run against the first, on the steps that both have.

`runs` reads them. `relations`, `conditions` with `differences`, `metrics` and `costs` each answer one question about a
pair, and `comparison` gathers the answers as JSON data. `text` and `page` render that, and `overlays` draws the charts.
In every field, `before` is the first run's value and `after` the later one's.
"""
