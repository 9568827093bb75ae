"""Pure functions of records: views, findings, comparisons."""
