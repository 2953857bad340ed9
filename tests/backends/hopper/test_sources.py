"""What Python reads from the kernels' headers."""

from support import output_of, start_python

FIRST_CALLS_AT_ONCE = """
    import threading, time
    from concurrent.futures import ThreadPoolExecutor
    from finegemm.backends.hopper.common import sources
    parse, start = sources.parse_structs, threading.Barrier(4)
    sources.parse_structs = lambda text: time.sleep(0.1) or parse(text)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda _: (start.wait(), sources.structs().Source)[1], range(4))
    print(len({*found, sources.structs().Source}))
"""


def test_threads_that_all_make_the_first_call_get_the_same_structs():
    """ctypes refuses a field of an equal class from another reading."""
    assert output_of(start_python(FIRST_CALLS_AT_ONCE)) == "1"
