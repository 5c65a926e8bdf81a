"""`workers`: named groups of workers with an `env` and an `allocator` of their own.

`settings` adds a group's values to the layers of the environment, each just over the general values of its own layer.
`selection` says which groups a worker is in. Ranks and nodes are places in an attempt and hosts are known only once
it is placed, so the controller asks again for every attempt. `checks` finds the groups that disagree or select nobody.
"""
