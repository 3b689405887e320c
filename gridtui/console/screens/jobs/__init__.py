"""The Jobs screen: the job table, and one job's map, failure causes and subjobs."""
