"""Commands on top of asv. They work in a checkout, and are not part of the package."""
