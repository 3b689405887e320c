"""Samples running work and forecasts jobs, only while a client or a `due` time needs that."""
