"""Ways in which a command ends: `endings.py NAME`."""

import atexit
import code
import os
import sys
import traceback

TOO_MANY_BYTES = 2**50


def reset_after_a_warning():
    if not os.path.exists("warned"):
        open("warned", "x").close()
        print("the allocator ran out of memory trying to allocate 2.00GiB", file=sys.stderr)
        raise ConnectionResetError(104, "Connection reset by peer")


def out_of_memory_then_chatter():
    atexit.register(print, "synced 3 files\n" * 40)
    bytearray(TOO_MANY_BYTES)


def out_of_memory_outlived():
    try:
        bytearray(TOO_MANY_BYTES)
    except MemoryError:
        traceback.print_exc()
    # This also sets `sys.last_value`.
    code.InteractiveInterpreter().runsource(f"bytearray({TOO_MANY_BYTES})")
    sys.exit("no such shard")


globals()[sys.argv[1]]()
