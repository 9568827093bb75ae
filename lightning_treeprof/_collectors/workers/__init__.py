"""Dataloaders, and the time inside their workers.

The main process follows each loader (`collector`, `loader`), picks the batches to time (`schedule`) and adds
them up (`times`). A worker times one batch when told to (`messages`, `batch`, `transforms`, `search`,
`functions`), and has nothing installed otherwise. Without workers, `in_process` times the transforms.
"""
