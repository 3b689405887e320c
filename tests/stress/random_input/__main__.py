"""Sends random input to the console: python -m tests.stress.random_input [--seed N].

Without a seed, it runs sessions with new seeds until one fails or the time is over.
"""

import argparse
import secrets
import sys
import time

from tests.stress.random_input.launcher import run_session


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="how long to start new seeds")
    parser.add_argument("--seed", type=int, help="replay this seed, and print each step")
    parser.add_argument("--steps", type=int, default=1500, help="the minimum for each seed")
    options = parser.parse_args()
    if options.seed is not None:
        result = run_session(options.seed, options.steps)
        print(result.stdout + result.stderr, end="")
        sys.exit(result.returncode)
    deadline = time.monotonic() + options.seconds
    while time.monotonic() < deadline:
        seed = secrets.randbelow(10**9)
        result = run_session(seed, options.steps)
        print(*result.stdout.splitlines()[-20 if result.returncode else -1 :], sep="\n", flush=True)
        if result.returncode:
            command = f"python -m tests.stress.random_input --seed {seed} --steps {options.steps}"
            sys.exit(f"{result.stderr}\nReplay it with: .venv/bin/{command}")


if __name__ == "__main__":
    main()
