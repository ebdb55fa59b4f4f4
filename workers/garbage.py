"""The garbage collector's setting, for a process that translates many records."""

import gc


def collect_garbage_seldom() -> None:
    """Records are freed by reference count. At its default threshold the collector would only rescan what lives on."""
    gc.freeze()
    gc.set_threshold(100_000, 10, 10)
