"""From files, objects, the shell and the command line to one checked config, with the origin of every value."""
