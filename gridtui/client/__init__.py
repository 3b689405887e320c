"""The engine client, job planning and file validation that both front ends share."""
