"""Everything that touches a Megatron model."""
