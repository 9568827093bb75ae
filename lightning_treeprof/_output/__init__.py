"""Where results go: the public `Report`, files, loggers and the terminal."""
