"""Finds the minimum of a function with three sweeps, each finer than the last.

Run it with the Python in which gridtui is installed: python refine.py
"""

import gridtui

EVALUATE = """awk -v x={x} 'BEGIN { print "cost=" (x - 0.37) ^ 2 }' > "$GRIDTUI_OUTPUT" """

best_x = 0.0
for step in (1, 0.1, 0.01):
    values = [round(best_x + index * step, 2) for index in range(-5, 6)]
    job = gridtui.submit(kind="sweep", name="refine", params={"x": values}, command=EVALUATE)
    if job.wait().exit_code != 0:
        raise SystemExit(f"Job {job.id} failed. See: gridtui why {job.id}")
    best_row = min(job.get_results(), key=lambda row: float(row["cost"]))
    best_x = float(best_row["x"])
    print(f"step {step}: x = {best_x}")
