"""The Python API, which `gridtui` exports, and on which the commands are built."""
