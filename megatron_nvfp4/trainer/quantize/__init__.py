"""`apply_recipe`, its refusals and its back ends."""
