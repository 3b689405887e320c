"""SSH transports: paramiko where it supports the user's configuration, and OpenSSH otherwise."""

import sys

# paramiko's ssh_config parser, which is not used here, imports this optional package. That takes a
# tenth of the engine's startup time. A None entry makes the import fail.
sys.modules.setdefault("invoke", None)  # type: ignore[arg-type]
