"""Hit rates from the index alone: one shared cache, and one request at a time."""
