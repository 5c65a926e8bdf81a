"""`grug.Worker`, the interface that a training loop is written against. This code runs in the trainer's process.

`worker` holds the public class, and each other module is one part of it. The `link` to the supervisor carries
all messages to and from the launcher. Whatever the ranks must agree on (which checkpoint to restore, and at which
step to save or stop on request) is decided by the launcher, so that none of it needs a collective in the loop.
"""
