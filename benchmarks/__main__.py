"""Runs the benchmarks named on the command line, or all of them, and prints one table."""

import importlib
import sys
import time
import traceback

from benchmarks.measurement import report_row

BENCHMARK_NAMES = (
    "rate ceiling nodes scheduling resources check editor console screens flow array dispatch "
    "schedules files streams latency sweeps monitoring outputs timeline commands paste"
)

report_row("BENCHMARK", "MEASURED", "TARGET")
failed_names = []
for name in sys.argv[1:] or BENCHMARK_NAMES.split():
    print(f"\n[{name}] {time.strftime('%H:%M:%S')}", flush=True)
    try:
        importlib.import_module(f"benchmarks.{name}").main()
    except Exception:
        traceback.print_exc()
        failed_names.append(name)
if failed_names:
    sys.exit(f"These benchmarks failed: {' '.join(failed_names)}")
