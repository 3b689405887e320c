"""The flow screen, which shows a flow's tree while it is edited or while it runs."""
