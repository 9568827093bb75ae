"""The `treeprof` command."""
