"""Starting a runner on a node and connecting to it: `payload` on the host, `attach` on the node."""
