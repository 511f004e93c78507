"""SGLang's weight-update protocol."""
