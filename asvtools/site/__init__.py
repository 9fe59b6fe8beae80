"""The findings page, and what it adds to the rest of the site that `asv publish` makes."""
