"""`make check`: fail a commit that is worse than its base."""
