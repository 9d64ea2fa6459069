"""What only some runs need. Each file is one feature, which the core calls in a few places."""
