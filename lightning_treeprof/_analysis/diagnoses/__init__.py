"""Why an epoch was slow, what to do, and what that should gain."""
