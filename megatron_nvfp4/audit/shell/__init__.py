"""Follows a Bash script, without running anything, to the commands that it would start."""
