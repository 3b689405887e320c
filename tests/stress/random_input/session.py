"""The process of one session, which `launcher` starts with a seed and a minimum step count."""

import os
import sys
import traceback

from tests.stress.random_input.determinism import install_determinism, loop
from tests.stress.random_input.sandbox import enter_sandbox
lazy from tests.stress.random_input.explorer import explore_console, find_screen_types


def main(seed, min_step_count):
    install_determinism()
    # In the sandbox, an import could not cache its bytecode.
    find_screen_types()
    enter_sandbox(os.getcwd())
    try:
        loop.run_until_complete(explore_console(seed, min_step_count))
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
        os._exit(1)
    # The paused threads would never finish.
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
