"""Module rows inside code that torch.compile has made, on observed steps."""
