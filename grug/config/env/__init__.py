"""A worker's environment variables, merged from layers so that each value keeps its origin.

`settings` collects what the config, the shell and the command line give, `profiles` adds what the accelerator
needs, and `layers` merges them from weakest to strongest. Most variables are replaced whole. Those in `variables`,
such as XLA_FLAGS and MALLOC_CONF, merge flag by flag. The values of `secrets` are kept out of everything that is
shown or stored, and `placeholders` are filled in for each worker.
"""
