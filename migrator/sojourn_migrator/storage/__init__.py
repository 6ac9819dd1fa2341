"""What a migrator keeps on disk: its journal, and each task's output."""
