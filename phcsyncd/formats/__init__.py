"""Users' files: tables, captures and traces."""
