"""What this project changes in asv's commands. asv has no settings for these, so each module
wraps a part of the asv release that setup.py pins. docs/studies.md lists the changes."""
