"""Where a test has both cases and layouts, `make test` deals the layouts out among the cases.

Each case gets a layout on CPUs and one on GPUs, and each layout a case. The other pairs are marked `slow`.
"""

import pytest

_LAYOUT = ("devices", "strategy")  # the names of the parameters that make one
_FULL_PRODUCT = ("test_update.py", "test_collective_order.py")  # the oracle's tests, and those against hangs


def thin_out(items):
    tables = {}  # by test and kind of device: by case, by layout
    for item in items:
        given = getattr(item, "callspec", None)
        if not given or "devices" not in given.params or item.get_closest_marker("slow"):
            continue
        on_gpus = bool(item.get_closest_marker("cuda"))
        if item.path.name in _FULL_PRODUCT or (given.params["devices"] == 1 and not on_gpus):  # which is quick
            continue
        layout = tuple(repr(given.params.get(name)) for name in _LAYOUT)
        case = tuple(id(value) for name, value in given.params.items() if name not in _LAYOUT)
        tables.setdefault((item.path, item.originalname, on_gpus), {}).setdefault(case, {})[layout] = item
    for table in tables.values():
        for number, by_layout in enumerate(table.values()):
            turns = min(len(table), len(by_layout))
            for at, item in enumerate(by_layout.values()):
                if at % turns != number % turns:
                    item.add_marker(pytest.mark.slow)
