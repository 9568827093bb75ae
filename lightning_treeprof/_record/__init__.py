"""The stored form of an epoch. Nothing from here onward imports torch."""
