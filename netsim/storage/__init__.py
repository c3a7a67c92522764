"""Table schemas, run directories, checkpoints and format migrations."""
