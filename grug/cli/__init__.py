"""The `grug` command line.

`commands` declares every command as data: what it takes, its flags, its help and its handler. `arguments` parses a
command line against a declaration, and `help` prints the same declaration. `main` imports a handler only when its
command runs, so that no command waits for another's imports. `recipe` gives a Python script the same command line.
"""
