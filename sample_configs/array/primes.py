#!/usr/bin/env python3
"""Count primes in a first round of 20 tasks, and sum the counts in a second.

qsubarray python3 primes.py
"""

from math import isqrt
from pathlib import Path

TASK_COUNT, RANGE_SIZE = 20, 5000
COUNTS_DIRECTORY = Path("prime-counts")


def announce_round(task_count):
    """Announce a round. Return this run's index in the round, or -1 if it is not part of it."""
    print(f"TUTHPCLIB4D:submit:{task_count}", flush=True)
    return int(input())


def is_prime(number):
    return number > 1 and all(number % divisor for divisor in range(2, isqrt(number) + 1))


if (index := announce_round(TASK_COUNT)) >= 0:
    COUNTS_DIRECTORY.mkdir(exist_ok=True)
    count = sum(map(is_prime, range(index * RANGE_SIZE, (index + 1) * RANGE_SIZE)))
    (COUNTS_DIRECTORY / str(index)).write_text(str(count))

if announce_round(1) == 0:
    total = sum(int((COUNTS_DIRECTORY / str(part)).read_text()) for part in range(TASK_COUNT))
    print(f"There are {total} primes below {TASK_COUNT * RANGE_SIZE}.")
