"""An independent check of a run. It reads files only, and imports no store, policy or model."""
