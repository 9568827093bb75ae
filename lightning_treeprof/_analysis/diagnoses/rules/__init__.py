"""One rule to a file, or one family. A rule is a pure function of a record's metrics."""
