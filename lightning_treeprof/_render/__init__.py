"""Where records are drawn: text, tables, pages and traces."""
