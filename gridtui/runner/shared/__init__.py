"""Code that both the runner and the host use: the protocol, templates and file transfer."""
