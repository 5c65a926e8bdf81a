import pytest

from grug.hostmem import oom


@pytest.mark.parametrize(
    ("text", "memory", "size"),
    [
        ("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 12.5GiB.", "device", 25 * 2**29),
        ("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm. Used 34.5G of 30.75G hbm.", "device", 69 * 2**29),
        ("RESOURCE_EXHAUSTED: Out of host memory while trying to allocate 1024 bytes.", "host", 1024),
        ("MemoryError", "host", None),
        ("grpc RESOURCE_EXHAUSTED: Quota exceeded for requests per minute", None, None),
    ],
)
def test_the_errors_of_accelerators_are_read(text, memory, size):
    assert (oom.exhausted_memory(text), oom.requested_bytes(text)) == (memory, size)
