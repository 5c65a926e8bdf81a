"""Opens a store in the working folder, and prints the path of a key."""

from grug.storage import open_store

print(open_store("run").path("a/b"))
