"""Whose Python holds a row's self time."""
