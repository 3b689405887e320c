#!/bin/sh
# The SSH_ASKPASS program. It gets each response from the engine's socket, never from disk.
[ "$SSH_ASKPASS_PROMPT" = none ] && exit 0
exec "$GRIDTUI_ASK_PYTHON" -I -S -c '
import os, socket, sys
with socket.socket(socket.AF_UNIX) as engine:
    engine.connect(os.environ["GRIDTUI_ASK_SOCKET"])
    engine.sendall(os.fsencode(sys.argv[1]) + b"\0")
    response = engine.makefile("rb").read()
sys.stdout.buffer.write(response)
sys.exit(not response)
' "$PPID $1"
