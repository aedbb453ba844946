"""Benchmarks without model training: replay, live days, commands and dashboard pages."""

from functools import partial

from benchmarks.harness import create_lazy_benchmark

_create_benchmark = partial(create_lazy_benchmark, __name__)

ROWS = {
    "replay": _create_benchmark("replays", "compare_with_bt"),
    "other-peers": _create_benchmark("replays", "compare_with_other_peers"),
    "order-types": _create_benchmark("order_types", "compare_order_types"),
    "scale": _create_benchmark("replays", "measure_scaling"),
    "live": _create_benchmark("live", "measure_equal_weight_day"),
    "live-default": _create_benchmark("live", "measure_default_books_day"),
    "commands": _create_benchmark("commands", "measure_commands"),
}
