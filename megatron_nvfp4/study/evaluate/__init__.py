"""`evaluate`: scores stored weights on prompts under several recipes."""
