"""`doctor`, which checks this machine's libraries against a recipe."""
