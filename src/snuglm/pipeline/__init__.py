"""The stages of `snug auto` and the supervision of training processes."""
