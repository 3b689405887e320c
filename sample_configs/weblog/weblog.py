"""The `process` orders of weblog.flow. Arguments are strings, and return values are outputs."""

import os
import random
from collections import Counter

PAGES = {"/": 30, "/search": 40, "/cart": 15, "/checkout": 10, "/help": 5}
STATUSES = {200: 930, 304: 40, 404: 22, 500: 8}


def collect(requests, directory):
    """Write a day's access log, in place of fetching one from a web server."""
    count = int(requests)
    generator = random.Random(1)
    pages = generator.choices(list(PAGES), PAGES.values(), k=count)
    statuses = generator.choices(list(STATUSES), STATUSES.values(), k=count)
    path = os.path.join(directory, "access.log")
    with open(path, "w") as log:
        for number in range(count):
            minute = number * 24 * 60 // count
            log.write(f"{minute // 60:02}:{minute % 60:02} {pages[number]} {statuses[number]}\n")
    print(f"{count:,} requests are in {path}")
    return {"log": path}


def errors(log):
    statuses = _count_column_values(log, column=2)
    failed = sum(count for status, count in statuses.items() if int(status) >= 400)
    return {"percent": f"{100 * failed / sum(statuses.values()):.1f}"}


def busiest(log):
    return {"page": _count_column_values(log, column=1).most_common(1)[0][0]}


def _count_column_values(log, column):
    with open(log) as lines:
        counts = Counter(line.split()[column] for line in lines)
    for value, count in counts.most_common():
        print(f"{value:10}{count:8,}")
    return counts
