"""The report, its diagnosis and its text. Nothing here imports torch."""
