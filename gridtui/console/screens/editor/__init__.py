"""The editor for placement, flow, job and configuration files."""
