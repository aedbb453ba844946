"""Model benchmarks: VMD, online strategies, forests, agents and CUDA."""

from functools import partial

from benchmarks.harness import create_lazy_benchmark

_create_benchmark = partial(create_lazy_benchmark, __name__)

ROWS = {
    "vmd": _create_benchmark("kernels", "measure_vmd"),
    "online": _create_benchmark("kernels", "measure_online_strategies"),
    "forest": _create_benchmark("kernels", "measure_forest"),
    "agents": _create_benchmark("agents", "measure_time_to_score"),
    "cuda": _create_benchmark("kernels", "measure_cuda_signals"),
}
