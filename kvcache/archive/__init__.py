"""The files of a run. Nothing here imports the store, a policy or a model."""
