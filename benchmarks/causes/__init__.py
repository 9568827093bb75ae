"""Slow jobs and their fixed twins, to put each predicted gain beside a measured one."""
