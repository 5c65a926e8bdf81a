"""Every decision of a launch, as a state machine: `machine.handle(state, event, now)` returns effects.

The controller reads no clock, starts no thread and does no I/O. `grug.launcher.runner` carries its effects out and
feeds their results back as events, and the simulator does the same on a virtual clock.

A message from a rank costs the same at any world size. Only what involves every rank anyway, such as placing the
gang or naming the cause of a hang, visits them all.
"""
