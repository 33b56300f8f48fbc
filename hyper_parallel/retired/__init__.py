"""Released names that the package no longer uses itself. `aliases.py` leads their old paths here."""
