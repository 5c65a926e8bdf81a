"""Does what only works in a process that has no threads but its own."""

import os
import signal
import threading

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.kill(os.getpid(), signal.SIGUSR1)
print("got", signal.sigwait([signal.SIGUSR1]).name)
print("threads:", [thread.name for thread in threading.enumerate()])
