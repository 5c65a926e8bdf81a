"""The process that owns a run. It has the clock, the threads and the I/O, and leaves every decision to the controller.

`launch` takes the run directory and builds the parts. `runner` is the loop, which waits on nothing but its own queue.
"""
