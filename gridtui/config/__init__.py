"""Job settings and the configuration files: their schema, validation, precedence and loading."""
