"""Reads variables and flags from shell scripts, env files and Python scripts."""
