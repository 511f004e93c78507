"""A decoder's forward, in steps whose bits for a token do not depend on what else is in the batch.

Trainer, sampler and serving plugin all call these in bitwise mode. Backward passes are ordinary ones.
"""
