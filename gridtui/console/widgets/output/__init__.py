"""The output pane, which displays a subjob's output file of any size from any node."""
