"""The SQLite view: how records and outputs are written to it, and the questions that it answers."""
