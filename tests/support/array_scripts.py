"""Shell scripts that implement the client side of the array protocol."""

# Each task appends a line to "ran". A second-round task also counts the first-round lines.
TWO_ROUNDS_SCRIPT = """
echo TUTHPCLIB4D:submit:5; read i
[ $i -lt 0 ] || echo first $i >> ran
echo TUTHPCLIB4D:submit:2; read i
[ $i -lt 0 ] || echo second $i after $(grep -c first ran) >> ran
"""
TWO_ROUNDS_EXPECTED_LINES = [
    *(f"first {i}" for i in range(5)),
    "second 0 after 5",
    "second 1 after 5",
]

# Blocks until the file "go" exists. On SIGTERM, appends its index to "terminated".
BLOCKING_SCRIPT = """
trap 'echo $GRIDTUI_INDEX >> terminated; exit 0' TERM
echo task $GRIDTUI_INDEX waits
echo $GRIDTUI_INDEX >> began
until [ -e go ]; do sleep 0.05; done
echo $GRIDTUI_INDEX >> finished
"""
