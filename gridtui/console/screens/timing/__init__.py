"""The Timeline and Stats screens, which show where a job's time goes."""
