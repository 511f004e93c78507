"""Turns scored samples into an update of the weights."""
